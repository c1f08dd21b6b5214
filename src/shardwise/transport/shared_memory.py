"""The transport for CPU ranks on one host."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.channel import MESSAGE_BYTES, Mailbox
from shardwise.channel.segment import create_segment, tensor_over
from shardwise.transport.arena import ALIGNMENT_BYTES, round_up
from shardwise.transport.base import Pending, Route, Weights, WeightsSpec
from shardwise.transport.mapped import MappedWeights
from shardwise.transport.packing import Packing

STAGED = bytes(MESSAGE_BYTES)


class SharedMemoryTransport:
    """Shards are slices of one mapping, so there is nothing to gather and the host holds the model once.

    To reduce, each rank writes its gradients to its tray and says so; later, each sums its part of all trays.
    Two sets of trays take turns. A rank sums one reduce before it stages the next, so once all have staged
    reduce n + 1, the trays of reduce n are free.

    The caller must fence between writing a shard and any rank reading it, and the other way round.
    """

    name = "shared_memory"

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self.rank, self.size = mailbox, mailbox.index, len(mailbox.ranks)
        self._trays: dict[int, Tensor] = {}  # by turn: a row of bytes per rank
        self._turn = 0
        self._finish_last: Callable[[], object] = lambda: None
        self._unfinished: list[Tensor] | None = None  # where that reduce will put its results

    def bind(self, shards: Sequence[Tensor], spec: WeightsSpec) -> Weights:
        dtype = shards[0].dtype
        sizes = [layout.padded_numel * dtype.itemsize for layout in spec.layouts]
        starts = [0, *itertools.accumulate(round_up(size, ALIGNMENT_BYTES) for size in sizes)]
        segment, slots = self._new_segment(starts[-1]), []
        for shard, start, size in zip(shards, starts, sizes, strict=False):
            slots.append(tensor_over(segment[start : start + size], dtype))
            if shard.numel():
                # A storage of its own, or torch.save would write every rank's part.
                mine = start + self.rank * (size // self.size)
                home = tensor_over(segment[mine : mine + shard.nbytes], dtype).view(shard.shape)
                _torch.move_into(shard, home.copy_(shard))
        self._mailbox.share(None)  # a fence: all shards are in place
        return MappedWeights(slots, spec)

    def reduce(self, gradients: Sequence[Tensor], packing: Packing, scale: float, route: Route) -> Pending:
        return self._sum(gradients, packing, scale, rows=self.size, row=self.rank)

    def all_reduce(self, tensors: Sequence[Tensor], packing: Packing, scale: float, route: Route) -> Pending:
        return self._sum(tensors, packing, scale, rows=1, row=0)

    def _sum(self, tensors: Sequence[Tensor], packing: Packing, scale: float, rows: int, row: int) -> Pending:
        self._finish_last()
        self._turn = 1 - self._turn
        mine, terms = self._views(packing, rows, row)
        tensors, scale = packing.scaled_early(tensors, scale)
        packing.pack(tensors, mine)
        self._mailbox.post(STAGED)
        results: list[Tensor] = []

        def finish() -> list[Tensor]:
            if self._unfinished is results:
                self._mailbox.collect("reducing gradients")
                self._finish_last, self._unfinished = lambda: None, None
                results.extend(packing.shards_in(_scaled_sum(terms, scale, packing)))
            return results

        self._finish_last, self._unfinished = finish, results
        return finish

    def _views(self, packing: Packing, rows: int, row: int) -> tuple[Tensor, Tensor]:
        """This rank's tray, and a matrix with a column per rank whose rows it must sum."""
        nbytes = rows * packing.width * packing.dtype.itemsize
        if self._turn not in self._trays or self._trays[self._turn].size(1) < nbytes:
            segment = self._new_segment(self.size * round_up(max(nbytes, 1), ALIGNMENT_BYTES))
            self._trays[self._turn] = tensor_over(segment, torch.uint8).view(self.size, -1)
        trays, width = self._trays[self._turn].view(packing.dtype), packing.width
        gap = trays.size(1)
        return (
            trays.as_strided((rows, width), (width, 1), self.rank * gap),
            trays.as_strided((width, self.size), (1, gap), row * width),
        )

    def _new_segment(self, nbytes: int) -> torch.UntypedStorage:
        self._finish_last()
        return create_segment(nbytes, self._mailbox.share, self.rank == 0)


def _scaled_sum(terms: Tensor, scale: float, packing: Packing) -> Tensor:
    """Of the columns. A matrix product takes one pass, but in low precision it is slow and rounds the scale."""
    total = packing.new_row(terms.device)
    if terms.itemsize > 2 and _torch.cpu_products_keep_float32():
        return torch.mv(terms, _weights(terms.size(1), scale, terms.dtype), out=total).to(packing.result_dtype)
    first, second, *others = terms.unbind(1)
    torch.add(first, second, out=total)
    for term in others:
        total += term
    return total.to(torch.promote_types(total.dtype, packing.result_dtype)).mul_(scale).to(packing.result_dtype)


@functools.lru_cache(maxsize=64)
def _weights(size: int, scale: float, dtype: torch.dtype) -> Tensor:
    return torch.full((size,), scale, dtype=dtype, device="cpu")
