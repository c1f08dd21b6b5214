"""Weights from shards that may be in host memory."""

from collections.abc import Callable, Sequence

from torch import Tensor

from shardwise import _torch
from shardwise.transport.arena import Arena, alias
from shardwise.transport.base import Route, Supply, WeightsSpec


def copy_in(targets: list[Tensor], sources: list[Tensor]) -> None:
    """A copy from the host that also casts would cast on the CPU, so it goes in two steps."""
    if not any_elsewhere(sources, targets[0]):
        _torch.foreach_copy_(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        is_direct = source.dtype == target.dtype and target.is_contiguous()
        target.copy_(source if is_direct else source.to(target.device, non_blocking=True), non_blocking=True)


def any_elsewhere(sources: Sequence[Tensor], target: Tensor) -> bool:
    return not target.is_cpu and any(source.is_cpu for source in sources)


class SuppliedWeights:
    """For a group of one. Always a copy, since the shards may move."""

    needs_peers = False

    def __init__(self, shards: Sequence[Tensor], spec: WeightsSpec, supply: Supply) -> None:
        self._shards, self._supply = list(shards), supply
        self._arena = Arena([layout.numel for layout in spec.layouts], spec.dtype, spec.device)
        self._targets = [part.view(layout.shape) for part, layout in zip(self._arena.parts, spec.layouts, strict=True)]
        self.full = list(map(alias, self._targets))
        self._arrival: Callable[[], object] | None = None
        self._is_put_off = False
        self._arena.free()

    def start(self, route: Route = Route.FEW_COPIES) -> None:
        self._finish()
        sources = self._supply.locate(self._shards)
        self._is_put_off = not any_elsewhere(sources, self._arena.flat)  # nothing to overlap, so spare the memory
        if not self._is_put_off:
            self._arena.allocate()
            self._arrival = self._supply.lane.queue(lambda: copy_in(self._targets, sources))

    def wait(self) -> None:
        self._finish()
        if self._is_put_off:
            self._is_put_off = False
            self._arena.allocate()
            copy_in(self._targets, self._supply.locate(self._shards))

    def free(self, keep_nearby: bool = False) -> None:
        self._finish()
        self._is_put_off = False
        self._arena.free()

    def _finish(self) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival is not None:
            arrival()
