"""What every channel offers."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any

MESSAGE_BYTES = 128
MAX_OUTSTANDING = 8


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

    def share(self, value: Any, doing: object = "setting up") -> list[Any]:
        """Every rank's JSON value. No round may be outstanding."""
        mine = json.dumps(value).encode()
        sizes = [int.from_bytes(part, "little") for part in self._swap(len(mine).to_bytes(8, "little"), doing)]
        rounds = [self._swap(mine[at : at + MESSAGE_BYTES], doing) for at in range(0, max(sizes), MESSAGE_BYTES)]
        return [json.loads(b"".join(parts)[:size]) for size, *parts in zip(sizes, *rounds, strict=True)]

    def share_byte(self, number: int, doing: object) -> list[int]:
        """As `share`, in one round."""
        return [message[0] for message in self._swap(bytes([number]), doing)]

    def _swap(self, data: bytes, doing: object) -> list[bytes]:
        self.post(data.ljust(MESSAGE_BYTES, b"\0"))
        return split_round(self.collect(doing))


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
