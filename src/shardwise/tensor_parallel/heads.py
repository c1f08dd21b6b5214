"""Giving each rank whole attention heads, and its share of each part of a fused weight.

Weights always stay cut as `torch.chunk` cuts them, which is what `full_tensor()`, `fully_shard` and checkpoints
understand. Where the model needs another cut, the ranks swap columns of the activation.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.layout import chunk_ranges
from shardwise.transport.exchange import Exchange, Move

HEAD_WIDTH_ATTRIBUTES = ("head_dim", "head_size", "attention_head_size", "d_head")


@dataclass(frozen=True)
class Regrouping:
    moves: tuple[Move, ...]
    before: tuple[int, ...]  # each rank's number of columns
    after: tuple[int, ...]

    def reversed(self) -> "Regrouping":
        moves = sorted(Move(move.receiver, move.target, move.sender, move.source, move.length) for move in self.moves)
        return Regrouping(tuple(moves), self.after, self.before)

    def apply(self, tensor: Tensor, exchange: Exchange, label: str) -> Tensor:
        return _Regroup.apply(tensor, self, exchange, label)


class _Regroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, plan: Regrouping, exchange: Exchange, label: str) -> Tensor:
        ctx.arguments = plan, exchange, label
        return exchange.move(tensor, plan.moves, plan.before, plan.after[exchange.rank], label)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        plan, exchange, label = ctx.arguments
        return plan.reversed().apply(gradient, exchange, label), None, None, None


def columns_by_rank(parts: Sequence[int], heads: int | None, ranks: int) -> list[list[range]]:
    """The columns that each rank computes with: its share of each part, in order.

    With more ranks than heads, the others repeat a head, since attention code cannot run on none.
    """
    columns: list[list[range]] = [[] for _ in range(ranks)]
    for start, width in zip(itertools.accumulate(parts, initial=0), parts, strict=False):
        for rank, share in enumerate(chunk_ranges(width, ranks)):
            if heads is not None:
                first, last = (-(-heads * edge // ranks) for edge in (rank, rank + 1))
                first, last = (first, last) if heads >= ranks else (rank % heads, rank % heads + 1)
                share = range(first * width // heads, last * width // heads)
            columns[rank].append(range(start + share.start, start + share.stop))
    return columns


def from_chunks(parts: Sequence[int], heads: int | None, ranks: int) -> Regrouping | None:
    """What turns a column-parallel layer's output into `columns_by_rank`, or None if it is that already."""
    chunks, wanted = chunk_ranges(sum(parts), ranks), columns_by_rank(parts, heads, ranks)
    moves = []
    for receiver, runs in enumerate(wanted):
        for at, run in zip(itertools.accumulate(map(len, runs), initial=0), runs, strict=False):
            for sender, chunk in enumerate(chunks):
                if shared := range(max(run.start, chunk.start), min(run.stop, chunk.stop)):
                    source, target = shared.start - chunk.start, at + shared.start - run.start
                    moves.append(Move(sender, source, receiver, target, len(shared)))
    if all(move.sender == move.receiver for move in moves):
        return None
    return Regrouping(tuple(sorted(moves)), tuple(map(len, chunks)), tuple(sum(map(len, runs)) for runs in wanted))


def to_chunks(width: int, heads: int | None, ranks: int) -> Regrouping | None:
    """The way back, for a row-parallel layer's input. A repeated head counts once."""
    if heads is None or (there := from_chunks([width], heads, ranks)) is None:
        return None
    back = there.reversed()
    return Regrouping(tuple(move for move in back.moves if move.sender < heads), back.before, back.after)


def infer_heads(parent: nn.Module, columns: Mapping[Any, Sequence[int]], rows: Mapping[Any, int]) -> dict[Any, int]:
    """For the layers of an attention module, the most groups into which all their heads divide alike.

    `columns` has the parts of each column-parallel child, and `rows` the input width of each row-parallel one.
    """
    head_width = next(filter(None, (getattr(parent, name, None) for name in HEAD_WIDTH_ATTRIBUTES)), None)
    if not isinstance(head_width, int) or not columns or not rows or min(rows.values()) % head_width:
        return {}
    widest = min(rows.values()) if len(rows) > 1 else math.inf  # a block may hold its wider MLP's layers too
    layers = {**columns, **{layer: [width] for layer, width in rows.items()}}
    layers = {layer: parts for layer, parts in layers.items() if max(parts) <= widest}
    widths = [width for parts in layers.values() for width in parts]
    groups = math.gcd(*(width // head_width for width in widths if width % head_width == 0))
    if not groups or any(width % groups for width in widths):  # a gate may have one column per head
        return {}
    return dict.fromkeys(layers, groups)
