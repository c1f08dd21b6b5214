"""A channel over a gloo group of its own, for ranks on several hosts."""

import contextlib
import math
import threading
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _torch
from shardwise.channel.base import Channel
from shardwise.channel.watch import job_watch
from shardwise.errors import RankError

LOOK_AROUND = timedelta(seconds=1)
MOST_IN_ONE_HOP = 32


@dataclass
class _Round:
    work: dist.Work
    received: Tensor
    relayed: threading.Event | None  # set once the two above are the second hop's


class GlooChannel(Channel):
    """Each round is an asynchronous all-to-all, which takes one network hop.

    Many ranks stand in a square instead: each tells its row, and then tells its column what the row said. So 1,024
    ranks send 62 messages each, not 1,023. A thread starts the second hop, which peers may need while this rank works.
    """

    crosses_hosts = True

    def __init__(self, ranks: list[int], token: str, timeout: timedelta) -> None:
        self.ranks, self.index, self._timeout = ranks, ranks.index(dist.get_rank()), timeout
        store = dist.PrefixStore(f"shardwise/{token}", _torch.default_store())
        self._watch, width = job_watch(), row_width(len(ranks))
        row, column = divmod(self.index, width)
        self._row: Any = dist.ProcessGroupGloo(dist.PrefixStore(f"row {row}", store), column, width, timeout)
        self._rounds: deque[_Round] = deque()
        self._to_relay: SimpleQueue[_Round] | None = None
        if width < len(ranks):
            own = dist.PrefixStore(f"column {column}", store)
            self._to_relay = SimpleQueue()
            group = dist.ProcessGroupGloo(own, row, len(ranks) // width, timeout)
            threading.Thread(target=_relay, args=(self._to_relay, group), daemon=True).start()

    def post(self, message: bytes) -> None:
        self._rounds.append(
            round_ := _Round(*_tell_all(self._row, message), threading.Event() if self._to_relay else None)
        )
        if self._to_relay:
            self._to_relay.put(round_)

    def collect(self, doing: object) -> bytes:
        round_ = self._rounds[0]
        try:
            with self._watch.waiting(doing, self._timeout) as wait:
                while round_.relayed and not round_.relayed.wait(LOOK_AROUND.total_seconds()):
                    self._watch.check(wait)
                while not _finishes(round_.work, LOOK_AROUND):
                    self._watch.check(wait)
                round_.work.wait()
        except RankError:
            raise
        except RuntimeError as error:
            raise RankError(f"Rank {self.ranks[self.index]} lost a peer while {doing}: {error}") from None
        self._rounds.popleft()
        return round_.received.numpy().tobytes()


def row_width(size: int) -> int:
    """The divisor that makes the grid most nearly square, unless the ranks are few."""
    if size <= MOST_IN_ONE_HOP:
        return size
    return next(width for width in range(math.isqrt(size - 1) + 1, size + 1) if not size % width)


def _tell_all(group: Any, data: bytes) -> tuple[dist.Work, Tensor]:
    sent = torch.frombuffer(bytearray(data * group.size()), dtype=torch.uint8).view(group.size(), -1)
    received = torch.empty_like(sent)
    return group.alltoall_base(received, sent, [], []), received


def _relay(rounds: "SimpleQueue[_Round]", column: Any) -> None:
    while True:
        round_ = rounds.get()
        with contextlib.suppress(RuntimeError):  # `collect` then meets the same error
            round_.work.wait()
            round_.work, round_.received = _tell_all(column, round_.received.numpy().tobytes())
        assert round_.relayed
        round_.relayed.set()


def _finishes(work: dist.Work, within: timedelta) -> bool:
    try:
        return work.wait(within)
    except RuntimeError:  # either the time ran out, and the work goes on, or the work failed
        return work.is_completed()
