"""The gloo and NCCL transports: large tensors travel as they are, and small ones packed together."""

import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _torch
from shardwise.layout import Layout
from shardwise.transport.arena import Arena, alias
from shardwise.transport.base import Pending, Weights, WeightsSpec
from shardwise.transport.packing import Packing
from shardwise.transport.wires import CustomWire, Rows, Wait, Wire


class CollectiveTransport:
    def __init__(self, wire: Wire, pack_below_bytes: int | None = None) -> None:
        self.wire = wire
        self.pack_below_bytes = wire.pack_below_bytes if pack_below_bytes is None else pack_below_bytes
        self.name, self.rank, self.size = wire.name, wire.group.rank(), wire.group.size()
        self._nearby_wires: dict[int, Wire] = {}

    def bind(self, shards: Sequence[Tensor], spec: WeightsSpec) -> Weights:
        nearby = self._nearby_wire(spec.nearby) if spec.nearby and not isinstance(self.wire, CustomWire) else None
        return GatheredWeights(shards, spec, self.wire, self._count_unpacked(spec.layouts, spec.dtype), nearby)

    def reduce(self, gradients: Sequence[Tensor], packing: Packing, scale: float) -> Pending:
        gradients, scale = _scale_early_if_needed(gradients, packing, scale)
        count = self._count_unpacked(packing.layouts, packing.dtype)
        row = gradients[0].new_empty(packing.width, dtype=packing.dtype)
        inputs, widths = list(gradients[:count]), packing.sizes[:count]
        for index, (gradient, width) in enumerate(zip(inputs, widths, strict=True)):
            if gradient.dtype != row.dtype or gradient.numel() != width * self.size or not gradient.is_contiguous():
                inputs[index] = row.new_empty(self.size, width)
                packing.pack([gradient], inputs[index], first=index)
        if rest := packing.width - packing.offsets[count]:
            inputs.append(row.new_empty(self.size, rest))
            widths.append(rest)
            packing.pack(gradients[count:], inputs[-1], first=count)
        outputs = list(row.split_with_sizes(widths)) if count else [row]
        wait = self.wire.reduce_scatter(outputs, inputs) if inputs else None
        return lambda: _finish(wait, row, packing, scale)

    def all_reduce(self, tensors: Sequence[Tensor], packing: Packing, scale: float) -> Pending:
        tensors, scale = _scale_early_if_needed(tensors, packing, scale)
        row = tensors[0].new_empty(packing.width, dtype=packing.dtype)
        packing.pack(tensors, row[None])
        wait = self.wire.all_reduce(row)
        return lambda: _finish(wait, row, packing, scale)

    def _count_unpacked(self, layouts: Sequence[Layout], dtype: torch.dtype) -> int:
        """How many of the leading tensors are worth a message of their own."""
        for index, layout in enumerate(layouts):
            if layout.dim or layout.numel * dtype.itemsize < max(self.pack_below_bytes, 1):
                return index
        return len(layouts)

    def _nearby_wire(self, size: int) -> Wire:
        if size not in self._nearby_wires:
            first = self.rank - self.rank % size
            ranks = dist.get_process_group_ranks(self.wire.group)[first : first + size]
            group = dist.new_group(ranks, backend=dist.get_backend(self.wire.group), use_local_synchronization=True)
            self._nearby_wires[size] = type(self.wire)(group)
        return self._nearby_wires[size]


def _scale_early_if_needed(tensors: Sequence[Tensor], packing: Packing, scale: float) -> tuple[Sequence[Tensor], float]:
    """A float16 sum can overflow where the mean would not."""
    if packing.dtype == torch.float16 and scale < 1:
        return _torch.foreach_mul(list(tensors), scale), 1.0
    return tensors, scale


def _finish(wait: Wait | None, row: Tensor, packing: Packing, scale: float) -> list[Tensor]:
    if wait:
        wait()
    if row.dtype == packing.result_dtype:
        return packing.shards_in(row if scale == 1 else row.mul_(scale))
    return packing.shards_in((row * _factor(scale, packing.result_dtype, row.device)).to(packing.result_dtype))


@functools.lru_cache(maxsize=64)
def _factor(scale: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Multiplying by this scales and widens in one kernel."""
    return torch.tensor([scale], dtype=dtype, device=device)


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
        full = [part[: layout.numel].view(layout.shape) for part, layout in zip(parts, layouts, strict=True)]
        self.full = [alias(tensor) for tensor in full]
        self._buffers = [Rows(part, wire.group) for part in parts[:count]]
        self._my_places = [layouts[index].shard_in(rows.mine, rank) for index, rows in enumerate(self._buffers)]

        self._packing = Packing(layouts[count:], rank, spec.dtype)
        self._staging = Arena([self._packing.width * wire.group.size()], spec.dtype, spec.device)
        self._staged = Rows(self._staging.parts[0], wire.group)
        self._my_places += self._packing.shards_in(self._staged.mine)
        self._unpacked = [Rows(part, wire.group).matrix for part in parts[count:]]
        if self._packing.width:
            self._buffers.append(self._staged)
        self._reordered = [
            (layout.by_rank(tensor), matrix.view(layout.ranks, *layout.slot_shape))
            for layout, tensor, matrix in zip(
                layouts[count:], full[count:], self._staged.matrix.split(self._packing.sizes, 1), strict=True
            )
            if layout.dim
        ]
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
            self._wait, self._unpacks = self._wire.all_gather(self._buffers), self._packing.width > 0

    def wait(self) -> None:
        if self._wait is None:
            return
        wait, self._wait = self._wait, None
        wait()
        if self._unpacks:
            self._unpack()
            self._staging.free()

    def free(self, keep_nearby: bool = False) -> None:
        self.wait()
        keeps = keep_nearby and self._nearby_wire
        self._kept = Rows(self._arena.flat, keeps.group).mine.clone() if keeps else None
        self._arena.free()

    def _unpack(self) -> None:
        # One call copies everything out as if it were cut by rows; the others are then put in their true order.
        torch.split_with_sizes_copy(self._staged.matrix, self._packing.sizes, dim=1, out=self._unpacked)
        for target, source in self._reordered:
            target.copy_(source)
