"""How ranks that run different code still issue the same collectives in the same order.

Each rank posts what it wants; round k holds every rank's k-th message; and every rank acts on each round, in order,
by the same rules:

1. A bucket that any rank asks for is gathered by all.
2. A bucket is reduced once every rank has either called it ready or ended its call. The reduce covers the
   parameters that any rank has a gradient for.
3. A rank that has ended keeps posting END, and so keeps serving, until all have.
"""

import struct
from collections import defaultdict, deque
from collections.abc import Sequence
from enum import IntEnum
from itertools import zip_longest
from typing import NamedTuple, NoReturn, Protocol

from shardwise.channel import MAX_OUTSTANDING, MESSAGE_BYTES, Channel
from shardwise.channel.base import split_round
from shardwise.errors import RankError, ShardwiseError, name_ranks

_HEADER = struct.Struct("<BBHII")
MAX_USED_FLAGS = 8 * (MESSAGE_BYTES - _HEADER.size)


class Op(IntEnum):
    WORK = 0
    END = 1
    FAILED = 2
    RESYNC = 3
    # Votes, which all ranks must cast in one round:
    FORWARD = 4
    BACKWARD = 5
    SET_UP = 6
    RETURN_GRADIENTS = 7
    STEP = 8


class Sync(IntEnum):
    """How far a bucket's gradients travel in this backward."""

    NOWHERE = 0
    SHARDS_ONLY = 1
    EVERYWHERE = 2


class Gather(NamedTuple):
    bucket: int
    from_nearby: bool = False


class Ready(NamedTuple):
    bucket: int
    sync: Sync
    used: int  # bit i: this rank has a gradient for parameter i


class Message(NamedTuple):
    op: int
    from_nearby: int = 0
    sync: int = 0
    gather: int = 0  # a bucket's number, or 0; a vote's subject; END's digest
    ready: int = 0
    used: int = 0  # or a vote's flags

    def encode(self) -> bytes:
        return _HEADER.pack(*self[:-1]) + self.used.to_bytes(MAX_USED_FLAGS // 8, "little")

    @classmethod
    def decode(cls, data: bytes) -> "Message":
        return cls._make((*_HEADER.unpack_from(data), int.from_bytes(data[_HEADER.size :], "little")))


class Server(Protocol):
    """Carries out what was agreed."""

    def gather(self, bucket: int, from_nearby: bool) -> None: ...
    def reduce(self, bucket: int, sync: Sync, used: int) -> None: ...
    def name_of(self, bucket: int) -> str: ...


class Agreement:
    def __init__(self, channel: Channel, server: Server) -> None:
        self.channel, self._server = channel, server
        self.posted = 0
        self.doing: object = "starting"  # for reports
        self.static = False  # all ranks promised to run the same code, so they act without asking
        self.lost: RankError | None = None
        self._outstanding: deque[tuple[Message, bytes]] = deque()
        self._in_call = self._out_of_step = False
        self._forget_call()

    def prepare(self) -> None:
        """Open a root call. From here on, `fail` tells the other ranks."""
        if self.lost:
            raise self.lost
        while self._out_of_step:
            if not self._outstanding:
                self._post(Message(Op.RESYNC))
            self._out_of_step = any(message.op != Op.RESYNC for message in self._collect())
        self._in_call = True

    def vote(self, op: Op, subject: int, flags: int) -> int:
        """The union of all ranks' flags. Raises on all ranks unless all vote on this subject now."""
        self.settle(self.posted)
        self._post(Message(op, gather=subject, used=flags))
        messages = self._collect()
        self._check(messages)
        for message in messages:
            flags |= message.used
        return flags

    def confer(self, flags: int) -> int:
        """A vote of a compiled step, between root calls."""
        self.doing = "calling a compiled step"
        self.prepare()
        try:
            return self.vote(Op.STEP, 0, flags)
        finally:
            self._in_call = False

    def give_up(self) -> None:
        """As `fail`, for an error between root calls."""
        self._in_call = True
        self.fail()

    def propose(self, gathers: Sequence[Gather], readies: Sequence[Ready]) -> None:
        """Post a round for each gather, in order; the readies ride along."""
        if self.static:
            self._act_alone(gathers, readies)
            return
        for gather, ready in zip_longest(gathers, readies):
            (bucket, nearby), (finished, sync, used) = gather or (0, False), ready or (0, 0, 0)
            self.settle(self.posted - MAX_OUTSTANDING + 1)
            self._post(Message(Op.WORK, nearby, sync, bucket, finished, used))

    def settle(self, through: int) -> None:
        """Act on the first `through` rounds."""
        while self._outstanding and self.posted - len(self._outstanding) < through:
            messages = self._collect()
            self._check(messages)
            self._act(messages)

    def end(self) -> None:
        """Serve the other ranks until all have ended. This is also a fence."""
        self.settle(self.posted)
        while len(self._ended) < len(self.channel.ranks):
            self._post(Message(Op.END, gather=self._digest))
            self.settle(self.posted)
        self._in_call = False
        self._forget_call()

    def fail(self) -> None:
        """Leave the call without waiting for its end. The other ranks raise when they reach this round."""
        try:
            if self._in_call and not self._out_of_step and not self.lost:
                self.settle(self.posted)  # the others may be inside these rounds' collectives
                self._post(Message(Op.FAILED))
        finally:
            self._out_of_step |= self._in_call
            self._in_call = False
            self._forget_call()

    def _forget_call(self) -> None:
        self._ended: set[int] = set()
        self._ready: dict[int, tuple[set[int], int]] = {}  # bucket: (the ranks that are ready, the union of used)
        self._syncs: dict[int, tuple[int, int]] = {}  # bucket: (sync, the first rank that said so)
        self._digest: int = 0  # of what this rank did without asking
        self.static = False

    def _post(self, message: Message) -> None:
        data = message.encode()
        self.channel.post(data)
        self._outstanding.append((message, data))
        self.posted += 1

    def _collect(self) -> list[Message]:
        """The oldest round: a message per rank, or just one if all are equal."""
        try:
            joined = self.channel.collect(self.doing)
        except RankError as error:
            self.lost = error
            raise
        mine, data = self._outstanding.popleft()
        if joined == data * len(self.channel.ranks):
            return [mine]
        return [Message.decode(part) for part in split_round(joined)]

    def _check(self, messages: list[Message]) -> None:
        if len(messages) == 1:
            return
        ranks = self.channel.ranks
        if failed := [rank for rank, message in zip(ranks, messages, strict=True) if message.op == Op.FAILED]:
            self._out_of_step = True
            raise RankError(
                f"{name_ranks(failed).capitalize()} raised an error while rank {ranks[self.channel.index]} was "
                f"{self.doing}, so this call is given up on all ranks. The cause is in that rank's own output."
            )
        subjects = {(message.op, message.gather) for message in messages}
        if len(subjects) > 1 and any(op >= Op.FORWARD for op, _ in subjects):
            self._refuse(
                f"Ranks disagree: {self._describe(messages)}. Every rank must enter each forward, generate and "
                "backward of the outermost sharded module; only what happens inside those may differ."
            )
        if len(subjects) > 1 and self.static:
            self._refuse("Ranks promised a static graph but ran different modules. Call set_static_graph(False).")

    def _act_alone(self, gathers: Sequence[Gather], readies: Sequence[Ready]) -> None:
        self._digest = hash((self._digest, *gathers, *readies)) % 2**32  # integers hash alike in every process
        self._serve(gathers, readies)

    def _serve(self, gathers: Sequence[Gather], readies: Sequence[Ready]) -> None:
        for gather in gathers:
            self._server.gather(*gather)
        for ready in readies:
            if ready.sync is not Sync.NOWHERE:
                self._server.reduce(*ready)

    def _act(self, messages: list[Message]) -> None:
        size, alike = len(self.channel.ranks), len(messages) == 1
        if alike and messages[0].op == Op.WORK and not self._ready:  # the usual round
            _, nearby, sync, wanted_bucket, ready, used = messages[0]
            gathers = [Gather(wanted_bucket, bool(nearby))] if wanted_bucket else ()
            return self._serve(gathers, [Ready(ready, Sync(sync), used)] if ready else ())
        wanted = [message for message in messages if message.op == Op.WORK and message.gather]
        buckets = dict.fromkeys(message.gather for message in wanted)
        from_nearby = len(buckets) == 1 and sum(message.from_nearby for message in wanted) == len(messages)
        for index, message in enumerate(messages):
            senders = range(size) if alike else (index,)
            if message.op == Op.END:
                self._ended.update(senders)
            elif message.ready:
                self._note_ready(message, senders)
        for bucket in buckets:
            self._server.gather(bucket, from_nearby)
        for bucket, (ranks, used) in list(self._ready.items()):
            if len(ranks | self._ended) == size:
                del self._ready[bucket]
                self._server.reduce(bucket, Sync(self._syncs[bucket][0]), used)

    def _note_ready(self, message: Message, senders: Sequence[int]) -> None:
        sync, first = self._syncs.setdefault(message.ready, (message.sync, senders[0]))
        if sync != message.sync:
            self._refuse(
                f"{name_ranks(self.channel.ranks[index] for index in (first, senders[0])).capitalize()} disagree on "
                f"whether to synchronize the gradients of {self._server.name_of(message.ready)} in this backward. "
                "Call set_requires_gradient_sync and set_requires_all_reduce alike on all ranks."
            )
        if sync != Sync.NOWHERE:
            ranks, used = self._ready.get(message.ready, (set(), 0))
            self._ready[message.ready] = ranks.union(senders), used | message.used

    def _describe(self, messages: list[Message]) -> str:
        ranks_by_deed = defaultdict(list)
        for rank, message in zip(self.channel.ranks, messages, strict=True):
            ranks_by_deed[self._deed(message)].append(rank)
        return "; ".join(f"{name_ranks(ranks)} {deed}" for deed, ranks in ranks_by_deed.items())

    def _deed(self, message: Message) -> str:
        match message.op:
            case Op.FORWARD:
                return f"began a forward of {f'sharded model {message.gather}' if message.gather else 'a new model'}"
            case Op.BACKWARD:
                return "began a backward"
            case Op.SET_UP:
                return "called another sharded model for the first time"
            case Op.RETURN_GRADIENTS:
                return f"needed the gradients of {self._server.name_of(message.gather)} at once"
            case Op.STEP:
                return "called a compiled step"
            case Op.WORK:
                return f"reached {self._server.name_of(message.gather or message.ready)}"
        return "finished the call"

    def _refuse(self, reason: str) -> NoReturn:
        self._out_of_step = True
        raise ShardwiseError(reason)
