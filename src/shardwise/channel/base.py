"""What every channel offers."""

import json
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from shardwise.errors import RankError, name_ranks

MESSAGE_BYTES = 128
MAX_OUTSTANDING = 8
STALL_REPORT_SECONDS = 30.0

logger = logging.getLogger("shardwise")


class Channel(ABC):
    """Rounds of messages: round k holds each rank's k-th message.

    Posting never waits, so a rank may post up to `MAX_OUTSTANDING` rounds before it collects the first.
    """

    ranks: Sequence[int]  # global ranks, in the order of a round's messages
    index: int  # this rank's place in `ranks`
    crosses_hosts = False

    @abstractmethod
    def post(self, message: bytes) -> None:
        """Send this rank's next message, of `MESSAGE_BYTES` bytes."""

    @abstractmethod
    def collect(self, doing: object) -> bytes:
        """Wait for the oldest round not yet collected, and return its messages joined. Reports quote `doing`."""

    def share(self, value: Any) -> list[Any]:
        """Every rank's JSON value. No round may be outstanding."""
        mine = json.dumps(value).encode()
        sizes = [int.from_bytes(part, "little") for part in self._swap(len(mine).to_bytes(8, "little"))]
        rounds = [self._swap(mine[at : at + MESSAGE_BYTES]) for at in range(0, max(sizes), MESSAGE_BYTES)]
        return [json.loads(b"".join(parts)[:size]) for size, *parts in zip(sizes, *rounds, strict=True)]

    def _swap(self, data: bytes) -> list[bytes]:
        self.post(data.ljust(MESSAGE_BYTES, b"\0"))
        return split_round(self.collect("setting up"))


def split_round(joined: bytes) -> list[bytes]:
    return [joined[at : at + MESSAGE_BYTES] for at in range(0, len(joined), MESSAGE_BYTES)]


class SoloChannel(Channel):
    """For a rank with nobody to agree with."""

    def __init__(self, rank: int) -> None:
        self.ranks, self.index = [rank], 0
        self._posted: deque[bytes] = deque()

    def post(self, message: bytes) -> None:
        self._posted.append(message)

    def collect(self, doing: object) -> bytes:
        return self._posted.popleft()


class Stall:
    """One long wait for other ranks: reported once, and an error after the process group's timeout."""

    def __init__(self, rank: int, doing: object, timeout: timedelta) -> None:
        self._rank, self._doing, self._timeout = rank, doing, timeout.total_seconds()
        self._since, self._reported = time.monotonic(), False

    def check(self, absent: Sequence[int]) -> None:
        waited = time.monotonic() - self._since
        report = (
            f"Rank {self._rank} has waited {waited:.0f} s for {name_ranks(absent) if absent else 'other ranks'} "
            f"while {self._doing}. Every rank must enter each forward, generate and backward of a sharded model."
        )
        if waited > self._timeout:
            raise RankError(f"{report} If that rank is only slow, raise the process group's timeout.")
        if waited > STALL_REPORT_SECONDS and not self._reported:
            self._reported = True
            logger.warning(report)
