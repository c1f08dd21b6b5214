"""The gloo and NCCL transports: large tensors travel as they are, and small ones packed together."""

import functools
from collections.abc import Sequence
from typing import cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _torch
from shardwise.layout import Layout
from shardwise.transport.base import Pending, Route, Weights, WeightsSpec
from shardwise.transport.gathered import GatheredWeights
from shardwise.transport.lanes import Lane
from shardwise.transport.packing import Packing
from shardwise.transport.wires import CustomWire, Wait, Wire


class CollectiveTransport:
    def __init__(self, wire: Wire, lane: Lane, pack_below_bytes: int | None = None) -> None:
        self.wire = wire
        self._lanes = {Route.FEW_COPIES: lane, Route.FEW_NODES: lane, Route.NEARBY: lane, Route.FEW_CALLS: Lane()}
        self._pack_below = {
            Route.FEW_COPIES: wire.pack_below_bytes if pack_below_bytes is None else pack_below_bytes,
            Route.FEW_NODES: wire.pack_below_bytes_in_graph if pack_below_bytes is None else pack_below_bytes,
            Route.FEW_CALLS: wire.pack_below_bytes_for_host if pack_below_bytes is None else pack_below_bytes,
        }
        self.name, self.rank, self.size = wire.name, wire.group.rank(), wire.group.size()
        self._unpacked_counts: WeakKeyDictionary[Packing, int] = WeakKeyDictionary()
        self._nearby_wires: dict[int, Wire] = {}

    def bind(self, shards: Sequence[Tensor], spec: WeightsSpec) -> Weights:
        size = None if isinstance(self.wire, CustomWire) else spec.nearby
        nearby = self._nearby_wire(size, spec.device) if size else None
        counts = {route: self._count_unpacked(spec.layouts, spec.dtype, route) for route in self._pack_below}
        return GatheredWeights(shards, spec, self.wire, self._lanes, counts, nearby)

    def reduce(self, gradients: Sequence[Tensor], packing: Packing, scale: float, route: Route) -> Pending:
        return self._lanes[route].run(
            functools.partial(self._reduce, gradients, packing, scale, _Rows(packing, gradients[0].device))
        )

    def all_reduce(self, tensors: Sequence[Tensor], packing: Packing, scale: float, route: Route) -> Pending:
        return self._lanes[route].run(
            functools.partial(self._all_reduce, tensors, packing, scale, _Rows(packing, tensors[0].device))
        )

    def _reduce(self, gradients: Sequence[Tensor], packing: Packing, scale: float, rows: "_Rows") -> Pending:
        gradients, scale = packing.scaled_early(gradients, scale)
        if (count := self._unpacked_counts.get(packing)) is None:
            # Whatever the route, so that sums always round alike.
            count = self._unpacked_counts[packing] = self._count_unpacked(
                packing.layouts, packing.dtype, Route.FEW_COPIES
            )
        row, dtype = rows.for_sum(), packing.dtype
        inputs, widths = [], packing.sizes[:count]
        for index, gradient in enumerate(gradients[:count]):
            if gradient.dtype is dtype and packing.layouts[index].is_even:
                inputs.append(gradient.ravel())
            else:
                inputs.append(self._packed([gradient], packing, index, widths[index]))
        if rest := packing.width - packing.offsets[count]:
            inputs.append(self._packed(gradients[count:], packing, count, rest))
            widths.append(rest)
        outputs = list(row.split_with_sizes(widths)) if count else [row]
        wait = self.wire.reduce_scatter(outputs, inputs) if inputs else None
        return lambda: rows.finish(wait, row, scale)

    def _all_reduce(self, tensors: Sequence[Tensor], packing: Packing, scale: float, rows: "_Rows") -> Pending:
        tensors, scale = packing.scaled_early(tensors, scale)
        row = rows.for_sum()
        packing.pack(tensors, row[None])
        wait = self.wire.all_reduce(row)
        return lambda: rows.finish(wait, row, scale)

    def _packed(self, tensors: Sequence[Tensor], packing: Packing, first: int, width: int) -> Tensor:
        buffer = tensors[0].new_empty(self.size, width, dtype=packing.dtype)
        packing.pack(tensors, buffer, first)
        return buffer.view(-1)

    def _count_unpacked(self, layouts: Sequence[Layout], dtype: torch.dtype, route: Route) -> int:
        """How many of the leading tensors are worth a message of their own."""
        for index, layout in enumerate(layouts):
            if layout.dim or layout.numel * dtype.itemsize < max(self._pack_below[route], 1):
                return index
        return len(layouts)

    def _nearby_wire(self, size: int, device: torch.device) -> Wire:
        if size not in self._nearby_wires:
            first = self.rank - self.rank % size
            ranks = dist.get_process_group_ranks(self.wire.group)[first : first + size]
            timeout, backend = _torch.group_timeout(self.wire.group, device), dist.get_backend(self.wire.group)
            group = dist.new_group(ranks, timeout, backend, use_local_synchronization=True)  # it inherits neither
            self._nearby_wires[size] = type(self.wire)(cast(dist.ProcessGroup, group))  # this rank is a member
        return self._nearby_wires[size]


class _Rows:
    """The memory for a sum and for its result.

    The result's is taken on the calling stream. There it can reuse what activations have freed, as a side stream's
    cannot.
    """

    def __init__(self, packing: Packing, device: torch.device) -> None:
        self._packing, self._device, self._widens = packing, device, packing.dtype != packing.result_dtype
        if self._widens:
            self._result = torch.empty(packing.width, dtype=packing.result_dtype, device=device)
        else:
            self._result = packing.new_row(device)

    def for_sum(self) -> Tensor:
        return self._packing.new_row(self._device) if self._widens else self._result

    def finish(self, wait: Wait | None, total: Tensor, scale: float) -> list[Tensor]:
        if wait:
            wait()
        if self._widens:
            torch.mul(total, _factor(scale, total.dtype, self._result.dtype, self._device), out=self._result)
        elif scale != 1:
            total.mul_(scale)
        return self._packing.shards_in(self._result)


@functools.lru_cache(maxsize=64)
def _factor(scale: float, source: torch.dtype, target: torch.dtype, device: torch.device) -> Tensor:
    """Multiplying by this scales and casts in one kernel. In the narrower type, the scale itself would be rounded."""
    return torch.tensor([scale], dtype=torch.promote_types(source, target), device=device)
