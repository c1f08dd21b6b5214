"""Weights that are put together by an all-gather."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.transport.arena import Arena, alias
from shardwise.transport.base import Route, WeightsSpec
from shardwise.transport.lanes import Lane
from shardwise.transport.packing import Packing
from shardwise.transport.supplied import any_elsewhere, copy_in
from shardwise.transport.wires import Rows, Wait, Wire

# Copying between strided tensors moves one element per thread, so wide elements are several times quicker.
_TYPE_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class GatheredWeights:
    needs_peers = True

    def __init__(
        self,
        shards: Sequence[Tensor],
        spec: WeightsSpec,
        wire: Wire,
        lanes: Mapping[Route, Lane],
        unpacked_counts: Mapping[Route, int],
        nearby: Wire | None,
    ) -> None:
        self._shards, self._supply, self._nearby_wire, self._lanes = list(shards), spec.supply, nearby, lanes
        self._wait: Wait | None = None
        self._kept: Tensor | None = None
        self._arena = Arena([cut.padded_numel for cut in spec.layouts], spec.dtype, spec.device, spec.nearby or 1)
        parts = self._arena.parts
        self.full = [alias(part[: cut.numel].view(cut.shape)) for part, cut in zip(parts, spec.layouts, strict=True)]
        plans = {count: _Plan(self._arena, spec, wire, count) for count in set(unpacked_counts.values())}
        self._plans = {route: plans[count] for route, count in unpacked_counts.items()}
        self._arena.free()

    def start(self, route: Route = Route.FEW_COPIES) -> None:
        self.wait()
        sources = self._shards if self._supply is None else self._supply.locate(self._shards)
        is_slow = self._supply is not None and any_elsewhere(sources, self._arena.flat)
        if route is not Route.FEW_CALLS or is_slow:
            self._arena.allocate()  # here, so that on a GPU it shares the activations' pool and not the side stream's
        kept, self._kept = self._kept, None
        if route is Route.NEARBY and self._nearby_wire and kept is not None:
            self._wait = self._lanes[route].run(partial(self._gather_from_nearby, self._nearby_wire, kept))
        else:
            plan = self._plans.get(route) or self._plans[Route.FEW_COPIES]
            self._wait = self._lanes[Route.FEW_COPIES if is_slow else route].run(partial(plan.start, sources))

    def wait(self) -> None:
        if self._wait is not None:
            wait, self._wait = self._wait, None
            wait()

    def free(self, keep_nearby: bool = False) -> None:
        self.wait()
        keeps = keep_nearby and self._nearby_wire
        self._kept = Rows(self._arena.flat, keeps.group).mine.clone() if keeps else None
        self._arena.free()

    def _gather_from_nearby(self, wire: Wire, kept: Tensor) -> Wait:
        rows = Rows(self._arena.flat, wire.group)
        rows.mine.copy_(kept)
        return wire.all_gather([rows])


class _Plan:
    """The first `count` tensors are gathered in place, in `arena`; the rest pass through one staging buffer."""

    def __init__(self, arena: Arena, spec: WeightsSpec, wire: Wire, count: int) -> None:
        self._wire, rank = wire, wire.group.rank()
        self._copy_in = _torch.foreach_copy_ if spec.supply is None else copy_in
        self._arena, self._any_in_place, parts = arena, count > 0, arena.parts
        self._buffers = [Rows(part, wire.group) for part in parts[:count]]
        self._my_places = [spec.layouts[index].shard_in(rows.mine, rank) for index, rows in enumerate(self._buffers)]

        packing = Packing(spec.layouts[count:], rank, spec.dtype)
        self._staging = Arena([packing.width * wire.group.size()], spec.dtype, spec.device)
        staged = Rows(self._staging.parts[0], wire.group)
        self._my_places += packing.shards_in(staged.mine)
        if packing.width:
            self._buffers.append(staged)
        copies = list(_unpacking_copies(staged.matrix, packing, parts[count:]))
        self._unpacked, self._packed = [target for target, _ in copies], [source for _, source in copies]
        self._staging.free()

    def start(self, shards: list[Tensor]) -> Wait:
        if self._any_in_place:
            self._arena.allocate()
        self._staging.allocate()
        self._copy_in(self._my_places, shards)
        return partial(self._finish, self._wire.all_gather(self._buffers) if self._buffers else lambda: None)

    def _finish(self, arrive: Wait) -> None:
        arrive()
        self._arena.allocate()
        if self._packed:
            _torch.foreach_copy_(self._unpacked, self._packed)
        self._staging.free()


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
