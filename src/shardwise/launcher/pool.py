"""Rank processes that run one task after another."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import psutil

from shardwise.errors import RankError
from shardwise.launcher.forks import Fork
from shardwise.launcher.messages import Failure, Greeting

GRACE_SECONDS = 1.0  # for the rank that caused an error to report it, if a victim was quicker
EXIT_SECONDS = 30.0


class RankPool:
    """Fresh interpreters, so a script needs no `__main__` guard. They talk over loopback and private files only.

    Args:
        size: The number of ranks.
        device: "cpu" or "cuda".
        environment: Gives a rank's extra environment variables.
        libraries: What the ranks import while they wait for a first task.
        forks: Fork this process instead, which must not have computed anything or touched a GPU yet.
    """

    def __init__(
        self,
        size: int,
        device: str,
        environment: Callable[[int], Mapping[str, str]] = lambda rank: {},
        *,
        libraries: tuple[str, ...] = (),
        forks: bool = False,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="shardwise-")
        self._processes: list[subprocess.Popen | Fork] = []
        self._connections: list[Connection] = []
        self._has_run = False
        store = os.path.join(self._folder.name, "store")
        try:
            for rank in range(size):
                self._start({**_default_environment(rank, size), **environment(rank)}, forks)
                self._connections[-1].send(Greeting(rank, size, device, store, os.getpid(), sys.argv, libraries))
        except BaseException:
            self.close(kill=True)
            raise

    @property
    def is_open(self) -> bool:
        return bool(self._processes)

    def run(self, task: Callable[[], Any]) -> list[Any]:
        """Every rank's result. An error on any rank closes the pool."""
        if not self.is_open:
            raise RankError("These ranks have been stopped.")
        payload, self._has_run = cloudpickle.dumps(task), True
        try:
            for connection in self._connections:
                try:
                    connection.send_bytes(payload)
                except OSError:
                    continue  # reading from it will say how it died
            return self._gather_results()
        except BaseException:
            self.close(kill=True)
            raise

    def close(self, kill: bool = False) -> None:
        processes, self._processes = self._processes, []
        for number in (signal.SIGSTOP, signal.SIGKILL) if kill else ():  # all stop first, so none reports another's end
            for process in processes:
                process.send_signal(number)
        for connection in self._connections:
            connection.close()
        deadline = time.monotonic() + EXIT_SECONDS
        for process in processes:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._folder.cleanup()

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close(kill=not self._has_run)  # they may still be importing

    def _start(self, environment: dict[str, str], forks: bool) -> None:
        ours, theirs = socket.socketpair()
        self._connections.append(Connection(ours.detach()))
        with theirs:
            if forks:
                self._processes.append(Fork(theirs.fileno(), self._connections, environment))
                return
            # The path comes first, because shardwise itself may be on it.
            boot = "import sys; sys.path[:] = sys.argv[1:]; from shardwise.launcher.rank import serve"
            command = [sys.executable, "-c", f"{boot}; serve({theirs.fileno()})", *map(str, sys.path)]
            self._processes.append(subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]))

    def _gather_results(self) -> list[Any]:
        waiting: dict[Any, int] = {connection: rank for rank, connection in enumerate(self._connections)}
        results, failures, deadline = {}, [], None
        while waiting and (deadline is None or time.monotonic() < deadline):
            ready = wait(list(waiting), 0.5)
            for connection, rank in list(waiting.items()):
                # A dead rank's own children may keep its end of the socket open.
                if connection in ready or self._processes[rank].poll() is not None:
                    results[rank] = self._receive(connection, rank)
                    del waiting[connection]
                    if isinstance(results[rank], Failure):
                        failures.append(results[rank])
                        deadline = deadline or time.monotonic() + GRACE_SECONDS
        if failures:
            min(failures, key=lambda failure: (failure.is_consequence, failure.time)).reraise()
        return [results[rank] for rank in sorted(results)]

    def _receive(self, connection: Connection, rank: int) -> Any:
        try:
            if connection.poll():
                return pickle.loads(connection.recv_bytes())  # from our own child, over a private socket
        except (EOFError, OSError):
            pass
        status = self._processes[rank].wait()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
        return Failure.of_death(rank, RankError(f"Rank {rank} {how}.{hint}"))


def _default_environment(rank: int, size: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return {
        "OMP_NUM_THREADS": str(max(cores // size, 1)),
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
    }
