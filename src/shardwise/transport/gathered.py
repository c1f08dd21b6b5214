"""Weights that are put together by an all-gather."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.transport.arena import Arena, alias
from shardwise.transport.base import WeightsSpec
from shardwise.transport.packing import Packing
from shardwise.transport.wires import Rows, Wait, Wire

# Copying between strided tensors moves one element per thread, so wide elements are several times quicker.
_TYPE_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class GatheredWeights:
    """The first `count` tensors are gathered in place; the rest pass through one staging buffer."""

    needs_peers = True

    def __init__(
        self, shards: Sequence[Tensor], spec: WeightsSpec, wire: Wire, count: int, nearby: Wire | None
    ) -> None:
        self._wire, self._nearby_wire, self._shards = wire, nearby, list(shards)
        self._wait: Wait | None = None
        self._unpacks = False
        self._kept: Tensor | None = None
        rank, layouts = wire.group.rank(), spec.layouts

        self._arena = Arena([layout.padded_numel for layout in layouts], spec.dtype, spec.device, spec.nearby or 1)
        parts = self._arena.parts
        self.full = [alias(part[: cut.numel].view(cut.shape)) for part, cut in zip(parts, layouts, strict=True)]
        self._buffers = [Rows(part, wire.group) for part in parts[:count]]
        self._my_places = [layouts[index].shard_in(rows.mine, rank) for index, rows in enumerate(self._buffers)]

        packing = Packing(layouts[count:], rank, spec.dtype)
        self._staging = Arena([packing.width * wire.group.size()], spec.dtype, spec.device)
        staged = Rows(self._staging.parts[0], wire.group)
        self._my_places += packing.shards_in(staged.mine)
        if packing.width:
            self._buffers.append(staged)
        copies = list(_unpacking_copies(staged.matrix, packing, parts[count:]))
        self._unpacked, self._packed = [target for target, _ in copies], [source for _, source in copies]
        self._staging.free()
        self._arena.free()

    def start(self, from_nearby: bool = False) -> None:
        self.wait()
        self._arena.allocate()
        kept, self._kept = self._kept, None
        if from_nearby and self._nearby_wire:
            assert kept is not None
            rows = Rows(self._arena.flat, self._nearby_wire.group)
            rows.mine.copy_(kept)
            self._wait, self._unpacks = self._nearby_wire.all_gather([rows]), False
        elif self._buffers:
            self._staging.allocate()
            _torch.foreach_copy_(self._my_places, self._shards)
            self._wait, self._unpacks = self._wire.all_gather(self._buffers), bool(self._packed)

    def wait(self) -> None:
        if self._wait is None:
            return
        wait, self._wait = self._wait, None
        wait()
        if self._unpacks:
            _torch.foreach_copy_(self._unpacked, self._packed)
            self._staging.free()

    def free(self, keep_nearby: bool = False) -> None:
        self.wait()
        keeps = keep_nearby and self._nearby_wire
        self._kept = Rows(self._arena.flat, keeps.group).mine.clone() if keeps else None
        self._arena.free()


def _unpacking_copies(staged: Tensor, packing: Packing, parts: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Targets and sources. Neighbours of one size, which a block has many of, need only one copy between them."""
    ranks, layouts = len(staged), packing.layouts
    runs = itertools.groupby(range(len(parts)), lambda i: (packing.sizes[i], i if layouts[i].dim else None))
    for (size, _), run in runs:
        first, *others = run
        layout, part, count = layouts[first], parts[first], 1 + len(others)
        source = staged.narrow(1, packing.offsets[first], count * size)
        if size and layout.dim:
            yield layout.by_rank(part.view(layout.shape)), source.view(ranks, *layout.slot_shape)
        elif size:
            gap = parts[others[0]].storage_offset() - part.storage_offset() if others else size
            target = part.as_strided((ranks, count, size), (size, gap, 1))
            steps = (size, packing.offsets[first], packing.width)
            wide = _TYPE_OF_WIDTH[math.gcd(16, *(step * staged.itemsize for step in steps))]
            yield target.view(wide), source.view(ranks, count, size).view(wide)
