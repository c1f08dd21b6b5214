"""Weights whose shards this rank can all read, so that no peer has to help."""

from collections.abc import Sequence

from torch import Tensor

from shardwise import _torch
from shardwise.transport.arena import Arena, alias
from shardwise.transport.base import Route, WeightsSpec


class MappedWeights:
    """Uses the shards where they lie; copies only those that need another type or order."""

    needs_peers = False

    def __init__(self, slots: Sequence[Tensor], spec: WeightsSpec) -> None:
        """`slots` holds, for each tensor, all ranks' slots in a row."""
        copied = [
            slot.dtype != spec.dtype or (layout.dim > 0 and layout.ranks > 1)
            for slot, layout in zip(slots, spec.layouts, strict=True)
        ]
        sizes = [layout.numel * copies for layout, copies in zip(spec.layouts, copied, strict=True)]
        self._arena = Arena(sizes, spec.dtype, spec.device)
        self.full, self._sources, self._targets = [], [], []
        for slot, part, layout, copies in zip(slots, self._arena.parts, spec.layouts, copied, strict=True):
            source = slot[: layout.numel].view(layout.shape)
            full = part.view(layout.shape) if copies else source
            self.full.append(alias(full))
            if copies:
                self._sources.append(slot.view(layout.ranks, *layout.slot_shape) if layout.dim else source)
                self._targets.append(layout.by_rank(full) if layout.dim else full)
        self._arena.free()

    def start(self, route: Route = Route.FEW_COPIES) -> None:
        if self._targets:
            self._arena.allocate()
            _torch.foreach_copy_(self._targets, self._sources)

    def wait(self) -> None:
        """`start` did all the work."""

    def free(self, keep_nearby: bool = False) -> None:
        self._arena.free()
