"""Blocking collectives on activations, for tensor parallelism. Each gives a new tensor and leaves its input alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.channel import MESSAGE_BYTES, Channel, Mailbox
from shardwise.channel.base import split_round
from shardwise.channel.segment import create_segment, tensor_over
from shardwise.errors import ShardwiseError
from shardwise.parts import joined_along
from shardwise.transport.arena import ALIGNMENT_BYTES, round_up
from shardwise.transport.wires import Rows, Wire

SUM_IN_PARTS_FROM_BYTES = 1 << 20
MOST_CACHED_SHAPES = 256


class Move(NamedTuple):
    """A run of columns that goes from one rank to another."""

    sender: int
    source: int
    receiver: int
    target: int
    length: int


class Exchange(ABC):
    """`sizes` are all ranks' lengths along `dim`, and `label` says what the ranks should all be doing."""

    def __init__(self, channel: Channel, rank: int, size: int) -> None:
        self.channel, self.rank, self.size = channel, rank, size

    @abstractmethod
    def all_reduce(self, tensor: Tensor, label: str) -> Tensor: ...

    @abstractmethod
    def all_gather(self, tensor: Tensor, dim: int, sizes: Sequence[int], label: str) -> Tensor: ...

    @abstractmethod
    def reduce_scatter(self, tensor: Tensor, dim: int, sizes: Sequence[int], label: str) -> Tensor: ...

    def move(self, tensor: Tensor, moves: Sequence[Move], sizes: Sequence[int], length: int, label: str) -> Tensor:
        """A tensor of `length` columns, each the sum of those moved to it."""
        result = tensor.new_zeros(*tensor.shape[:-1], length)
        mine = [move for move in moves if move.receiver == self.rank]
        for move, columns in zip(mine, self._receive(tensor, moves, sizes, label), strict=True):
            result.narrow(-1, move.target, move.length).add_(columns)
        return result

    def share_number(self, number: int, label: str) -> list[int]:
        """Every rank's `number`."""
        if len(self.channel.ranks) == 1:  # as in a fake process group
            return [number] * self.size
        return self._agree(f"comparing in {label}", number)

    @abstractmethod
    def _receive(self, tensor: Tensor, moves: Sequence[Move], sizes: Sequence[int], label: str) -> Iterable[Tensor]:
        """The columns of the moves to this rank. `moves` is sorted by sender."""

    def _agree(self, doing: str, number: int = 0) -> list[int]:
        """Raise on all ranks unless all are doing the same. Gives their numbers."""
        message = (number.to_bytes(8, "little") + doing.encode()).ljust(MESSAGE_BYTES)[:MESSAGE_BYTES]
        self.channel.post(message)
        if (joined := self.channel.collect(doing)) == message * self.size:
            return [number] * self.size
        messages = split_round(joined)
        for rank, theirs in zip(self.channel.ranks, messages, strict=True):
            if theirs[8:] != messages[0][8:]:
                first, second = (text[8:].decode(errors="replace").strip() for text in (messages[0], theirs))
                raise ShardwiseError(
                    f"Rank {self.channel.ranks[0]} is {first}, but rank {rank} is {second}. All must make this "
                    "call, and the ranks of a tensor-parallel group must run the same modules on the same batch."
                )
        return [int.from_bytes(theirs[:8], "little") for theirs in messages]


class SharedExchange(Exchange):
    """Each rank copies its tensor to its tray, and after a fence reads what it needs from all trays.

    Two sets of trays take turns: a rank passes one fence only when all have finished reading from before the last.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__(mailbox, mailbox.index, len(mailbox.ranks))
        self._trays = torch.empty(2, self.size, 0, dtype=torch.uint8, device="cpu")
        self._turn = 0
        self._views: dict[tuple, list[Tensor]] = {}

    def all_reduce(self, tensor: Tensor, label: str) -> Tensor:
        if self.size > 2 and tensor.nbytes >= SUM_IN_PARTS_FROM_BYTES:  # or each rank would read everything
            sizes = [len(range(rank, tensor.numel(), self.size)) for rank in range(self.size)]
            part = self.reduce_scatter(tensor.reshape(-1), 0, sizes, label)
            return self.all_gather(part, 0, sizes, label).view(tensor.shape).detach()
        return _sum(self._publish(tensor, 0, None, "summing", label))

    def all_gather(self, tensor: Tensor, dim: int, sizes: Sequence[int], label: str) -> Tensor:
        return torch.cat(self._publish(tensor, dim, sizes, "gathering", label), dim)

    def reduce_scatter(self, tensor: Tensor, dim: int, sizes: Sequence[int], label: str) -> Tensor:
        start, terms = sum(sizes[: self.rank]), self._publish(tensor, 0, None, "scattering", label)
        return _sum([term.narrow(dim, start, sizes[self.rank]) for term in terms])

    def _receive(self, tensor: Tensor, moves: Sequence[Move], sizes: Sequence[int], label: str) -> Iterable[Tensor]:
        theirs = self._publish(tensor, tensor.ndim - 1, sizes, "regrouping", label)
        return [theirs[m.sender].narrow(-1, m.source, m.length) for m in moves if m.receiver == self.rank]

    def _publish(self, tensor: Tensor, dim: int, sizes: Sequence[int] | None, verb: str, label: str) -> list[Tensor]:
        """Every rank's tensor, readable until the next call."""
        doing = _describe(verb, tensor, dim, sizes, label)
        self._turn = 1 - self._turn
        key = (self._turn, tensor.dtype, tensor.shape, dim, sizes and tuple(sizes))
        views = self._views.get(key) or self._make_views(key, doing)
        views[self.rank].copy_(tensor)
        self._agree(doing)
        return views

    def _make_views(self, key: tuple, doing: str) -> list[Tensor]:
        turn, dtype, shape, dim, sizes = key
        shapes = [_resized(shape, dim, size) for size in sizes] if sizes else [shape] * self.size
        nbytes = round_up(max(1, *map(math.prod, shapes)) * dtype.itemsize, ALIGNMENT_BYTES)
        with torch.inference_mode(False), torch.no_grad():
            if nbytes > self._trays.size(2):
                self._agree(doing)
                nbytes = max(nbytes, 2 * self._trays.size(2))  # pages that are never touched cost nothing
                segment = create_segment(2 * self.size * nbytes, self.channel.share, self.rank == 0)
                self._trays, self._views = tensor_over(segment, torch.uint8).view(2, self.size, nbytes), {}
            if len(self._views) == MOST_CACHED_SHAPES:
                self._views.clear()
            pairs = zip(self._trays[turn].view(dtype), shapes, strict=True)
            self._views[key] = [tray[: math.prod(shape)].view(shape) for tray, shape in pairs]
        return self._views[key]


class WireExchange(Exchange):
    """Over the process group. The ranks first check that their calls match, which the backends leave undefined."""

    def __init__(self, wire: Wire, channel: Channel) -> None:
        super().__init__(channel, wire.group.rank(), wire.group.size())
        self._wire, self._checks = wire, len(channel.ranks) > 1  # a fake process group has one

    def all_reduce(self, tensor: Tensor, label: str) -> Tensor:
        self._check("summing", tensor, 0, None, label)
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._wire.group)
        return total

    def all_gather(self, tensor: Tensor, dim: int, sizes: Sequence[int], label: str) -> Tensor:
        self._check("gathering", tensor, dim, sizes, label)
        return joined_along(tensor, dim, sizes, self.rank, self._gather_slots)

    def reduce_scatter(self, tensor: Tensor, dim: int, sizes: Sequence[int], label: str) -> Tensor:
        self._check("scattering", tensor, 0, None, label)
        if min(sizes) == max(sizes):
            slots = tensor.unflatten(dim, (self.size, sizes[0])).movedim(dim, 0).contiguous()
        else:
            slots = tensor.new_zeros(self.size, *_resized(tensor.shape, dim, max(sizes)))
            for slot, part in zip(slots, tensor.split_with_sizes(list(sizes), dim), strict=True):
                slot.narrow(dim, 0, part.size(dim)).copy_(part)
        total = tensor.new_empty(slots.shape[1:])
        if slots.numel():
            self._wire.reduce_scatter([total.view(-1)], [slots.view(-1)])()
        return total if sizes[self.rank] == max(sizes) else total.narrow(dim, 0, sizes[self.rank]).clone()

    def _receive(self, tensor: Tensor, moves: Sequence[Move], sizes: Sequence[int], label: str) -> Iterable[Tensor]:
        self._check("regrouping", tensor, tensor.ndim - 1, sizes, label)
        leading, sent, counts = tensor.shape[:-1], [tensor.new_empty(0)], ([0] * self.size, [0] * self.size)
        for move in sorted((move for move in moves if move.sender == self.rank), key=lambda move: move.receiver):
            sent.append(tensor.narrow(-1, move.source, move.length).reshape(-1))
            counts[1][move.receiver] += sent[-1].numel()
        mine = [move for move in moves if move.receiver == self.rank]
        for move in mine:
            counts[0][move.sender] += move.length * leading.numel()
        received = tensor.new_empty(sum(counts[0]))
        dist.all_to_all_single(received, torch.cat(sent), *counts, group=self._wire.group)
        parts = received.split_with_sizes([move.length * leading.numel() for move in mine])
        return [part.view(*leading, move.length) for part, move in zip(parts, mine, strict=True)]

    def _gather_slots(self, slots: Tensor) -> None:
        self._wire.all_gather([Rows(slots.view(-1), self._wire.group)])()

    def _check(self, verb: str, tensor: Tensor, dim: int, sizes: Sequence[int] | None, label: str) -> None:
        if self._checks:
            self._agree(_describe(verb, tensor, dim, sizes, label))


def _describe(verb: str, tensor: Tensor, dim: int, sizes: Sequence[int] | None, label: str) -> str:
    shape = _resized(tensor.shape, dim, sum(sizes)) if sizes else tuple(tensor.shape)
    return f"{verb} a {tensor.dtype} tensor of shape {shape} in {label}"


def _resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _sum(terms: Sequence[Tensor]) -> Tensor:
    """In rank order, so that all ranks get the same bits."""
    total = terms[0] + terms[1]
    for term in terms[2:]:
        total += term
    return total
