"""News that reaches every rank whatever the others are doing: a tree of connections, served by a thread.

The system closes a connection when its process ends, however it ends. Unlike a missed heartbeat, that cannot be
mistaken for a slow rank.
"""

import contextlib
import json
import os
import secrets
import selectors
import socket
import threading
from collections.abc import Callable
from typing import Any

import psutil
import torch.distributed as dist

from shardwise import _torch

BRANCHES = 16
PATIENCE_SECONDS = 1.0


class Grapevine:
    """A rank listens only until its children have come, and admits only those who know its token from the store.

    `on_news` gets what other ranks spread, and `on_loss` a neighbour whose connection has closed.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, on_news: Callable[[Any], None], on_loss: Callable[[int], None]
    ) -> None:
        self._rank, self._on_news, self._on_loss = rank, on_news, on_loss
        self.store = store if rank else None  # until the parent is found; holding it would delay its cleanup
        self._greeted: tuple[socket.socket, bytes] | None = None  # what may be the parent, and the answer due
        self._selector, self._sending = selectors.DefaultSelector(), threading.Lock()
        self._neighbours: dict[socket.socket, int] = {}
        self._unread: dict[socket.socket, bytes] = {}
        self._awaited = set(range(BRANCHES * rank + 1, min(BRANCHES * (rank + 1) + 1, size)))
        self._token = secrets.token_hex(16)
        self._listener: socket.socket | None = None
        if self._awaited:
            family, address = _own_address(store)
            self._listener = socket.create_server((address, 0), family=family)
            self._selector.register(self._listener, selectors.EVENT_READ)
            store.set(f"shardwise/grapevine/{rank}", json.dumps([*self._listener.getsockname()[:2], self._token]))

    def serve(self, seconds: float) -> None:
        if self.store is not None and self._greeted is None:
            self._greet_parent(self.store)
        for key, _ in self._selector.select(seconds):
            connection: Any = key.fileobj
            if connection in self._unread:
                self._read(connection)
            else:
                self._add(connection.accept()[0])
        if self._listener is not None and not self._awaited:
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = None

    def spread(self, news: Any, heard_from: socket.socket | None = None) -> None:
        with self._sending:
            for connection in list(self._neighbours):
                if connection is not heard_from:
                    with contextlib.suppress(OSError):  # reading from it will tell if it has ended
                        connection.sendall(json.dumps(news).encode() + b"\n")

    def close(self) -> None:
        for connection in (*self._unread, *filter(None, [self._listener])):
            connection.close()
        self._selector.close()

    def _greet_parent(self, store: dist.Store) -> None:
        if store.check([key := f"shardwise/grapevine/{(self._rank - 1) // BRANCHES}"]):
            address, port, token = json.loads(store.get(key))
            with contextlib.suppress(OSError):  # after a restart, the store may still have the last attempt's address
                connection = socket.create_connection((address, port), PATIENCE_SECONDS)
                connection.sendall((greeting := f"{token} {self._rank}".encode()) + b"\n")
                self._add(connection)
                self._greeted = connection, b"welcome " + greeting

    def _add(self, connection: socket.socket) -> None:
        connection.settimeout(PATIENCE_SECONDS)
        self._selector.register(connection, selectors.EVENT_READ)
        self._unread[connection] = b""

    def _read(self, connection: socket.socket) -> None:
        try:
            data = connection.recv(1 << 16)
        except OSError:
            data = b""
        *lines, self._unread[connection] = (self._unread[connection] + data).split(b"\n")
        if connection not in self._neighbours and lines and not self._admits(connection, lines.pop(0)):
            return self._drop(connection)
        for line in lines:
            with contextlib.suppress(ValueError):  # cut short by a sender that ran out of patience
                self.spread(news := json.loads(line), connection)
                self._on_news(news)
        if not data or (connection not in self._neighbours and len(self._unread[connection]) > 100):
            self._drop(connection)

    def _admits(self, connection: socket.socket, greeting: bytes) -> bool:
        children = {f"{self._token} {child}".encode(): child for child in self._awaited}
        if self._greeted == (connection, greeting):
            self._neighbours[connection], self.store = (self._rank - 1) // BRANCHES, None
        elif greeting in children:
            with contextlib.suppress(OSError):
                connection.sendall(b"welcome " + greeting + b"\n")
                self._neighbours[connection] = children[greeting]
                self._awaited.remove(children[greeting])
        return connection in self._neighbours

    def _drop(self, connection: socket.socket) -> None:
        if self._greeted and self._greeted[0] is connection:
            self._greeted = None
        self._selector.unregister(connection)
        del self._unread[connection]
        connection.close()
        if (neighbour := self._neighbours.pop(connection, None)) is not None:
            self._on_loss(neighbour)


def _own_address(store: Any) -> tuple[socket.AddressFamily, str]:
    """Loopback on one host. Otherwise that of gloo's interface, or the one by which this host reaches the store."""
    store = _torch.innermost_store(store)
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE", "?") == os.environ.get("WORLD_SIZE")
    named = psutil.net_if_addrs().get(os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0], ())
    if not is_one_host and (address := next((at.address for at in named if at.family == socket.AF_INET), None)):
        return socket.AF_INET, address
    if is_one_host or not isinstance(store, dist.TCPStore):
        return socket.AF_INET, "127.0.0.1"
    family, _, _, _, target = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # sends nothing
        return family, probe.getsockname()[0]
