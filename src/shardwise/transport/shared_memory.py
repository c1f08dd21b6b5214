"""The transport for CPU ranks on one host."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.channel import MESSAGE_BYTES, Mailbox
from shardwise.channel.segment import create_segment
from shardwise.transport.arena import ALIGNMENT_BYTES, round_up
from shardwise.transport.base import Pending, Weights, WeightsSpec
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
        self._trays = [torch.empty(self.size, 0, dtype=torch.uint8, device="cpu")] * 2
        self._turn = 0
        self._finish_last: Callable[[], object] = lambda: None

    def bind(self, shards: Sequence[Tensor], spec: WeightsSpec) -> Weights:
        dtype = shards[0].dtype
        sizes = [layout.padded_numel * dtype.itemsize for layout in spec.layouts]
        starts = [0, *itertools.accumulate(round_up(size, ALIGNMENT_BYTES) for size in sizes)]
        segment, slots = self._new_segment(starts[-1]), []
        for shard, start, size in zip(shards, starts, sizes, strict=False):
            slots.append(_tensor_over(segment[start : start + size], dtype))
            if shard.numel():
                # A storage of its own, or torch.save would write every rank's part.
                mine = start + self.rank * (size // self.size)
                home = _tensor_over(segment[mine : mine + shard.nbytes], dtype).view(shard.shape)
                _torch.move_into(shard, home.copy_(shard))
        self._mailbox.share(None)  # a fence: all shards are in place
        return MappedWeights(slots, spec)

    def reduce(self, gradients: Sequence[Tensor], packing: Packing, scale: float) -> Pending:
        return self._sum(gradients, packing, scale, rows=self.size, row=self.rank)

    def all_reduce(self, tensors: Sequence[Tensor], packing: Packing, scale: float) -> Pending:
        return self._sum(tensors, packing, scale, rows=1, row=0)

    def _sum(self, tensors: Sequence[Tensor], packing: Packing, scale: float, rows: int, row: int) -> Pending:
        self._finish_last()
        trays = self._next_trays(rows * packing.width, packing.dtype).unflatten(1, (rows, packing.width))
        packing.pack(tensors, trays[self.rank])
        self._mailbox.post(STAGED)
        results: list[Tensor] = []

        def finish() -> list[Tensor]:
            if self._finish_last is finish:
                self._mailbox.collect("reducing gradients")
                self._finish_last = lambda: None
                weights = torch.full((self.size,), scale, dtype=packing.dtype, device="cpu")
                results.extend(packing.shards_in(torch.mv(trays[:, row].T, weights).to(packing.result_dtype)))
            return results

        self._finish_last = finish
        return finish

    def _next_trays(self, numel: int, dtype: torch.dtype) -> Tensor:
        self._turn, nbytes = 1 - self._turn, numel * dtype.itemsize
        if self._trays[self._turn].size(1) < nbytes:
            segment = self._new_segment(self.size * round_up(nbytes, ALIGNMENT_BYTES))
            with torch.inference_mode(False):
                self._trays[self._turn] = _tensor_over(segment, torch.uint8).view(self.size, -1)
        return self._trays[self._turn][:, :nbytes].view(dtype)

    def _new_segment(self, nbytes: int) -> torch.UntypedStorage:
        self._finish_last()
        return create_segment(nbytes, self._mailbox.share, self.rank == 0)


def _tensor_over(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)
