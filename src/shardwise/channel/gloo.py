"""A channel over a gloo group of its own, for ranks on several hosts."""

from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _torch
from shardwise.channel.base import MESSAGE_BYTES, Channel
from shardwise.channel.watch import job_watch
from shardwise.errors import RankError

LOOK_AROUND = timedelta(seconds=1)


class GlooChannel(Channel):
    """Each round is an asynchronous all-to-all, which takes one network hop however many ranks there are."""

    crosses_hosts = True

    def __init__(self, ranks: list[int], token: str, timeout: timedelta) -> None:
        self.ranks, self.index, self._timeout = ranks, ranks.index(dist.get_rank()), timeout
        store = dist.PrefixStore(f"shardwise/{token}", _torch.default_store())
        self._group: Any = dist.ProcessGroupGloo(store, self.index, len(ranks), timeout)
        self._watch = job_watch()
        self._rounds: deque[tuple[dist.Work, Tensor]] = deque()

    def post(self, message: bytes) -> None:
        sent = torch.frombuffer(bytearray(message * len(self.ranks)), dtype=torch.uint8).view(-1, MESSAGE_BYTES)
        received = torch.empty_like(sent)
        self._rounds.append((self._group.alltoall_base(received, sent, [], []), received))

    def collect(self, doing: object) -> bytes:
        work, received = self._rounds[0]
        try:
            with self._watch.waiting(doing, self._timeout) as wait:
                while not _finishes(work, LOOK_AROUND):
                    self._watch.check(wait)
                work.wait()
        except RankError:
            raise
        except RuntimeError as error:
            raise RankError(f"Rank {self.ranks[self.index]} lost a peer while {doing}: {error}") from None
        self._rounds.popleft()
        return received.numpy().tobytes()


def _finishes(work: dist.Work, within: timedelta) -> bool:
    try:
        return work.wait(within)
    except RuntimeError:  # either the time ran out, and the work goes on, or the work failed
        return work.is_completed()
