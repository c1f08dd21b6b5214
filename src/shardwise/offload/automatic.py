"""`AutoOffloadPolicy`: when each kind of tensor leaves the GPU and comes back.

Activations fill the GPU towards the end of forward, and gradients towards the end of backward. So optimizer state
leaves during forward, and as much as fits comes back during the last backward before a step.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardwise import _torch
from shardwise.errors import ShardwiseError
from shardwise.offload.demand import Demand, Need
from shardwise.offload.gpu import Gpu
from shardwise.offload.offloading import Offloading, Row
from shardwise.offload.pinned import lease_of
from shardwise.offload.store import Kind, Store
from shardwise.sizes import shown_bytes, usable_gpu_memory
from shardwise.transport.base import Supply
from shardwise.transport.packing import owned

UNKNOWN_SHARE = 1 / 3  # of the budget, kept free for work that has never been measured
LINK_SHARE = 0.14  # bytes that can cross the link while the GPU updates one byte of weights
TEMPORARIES = 3  # of one parameter's size, in an optimizer that updates them one by one


class Automatic(Offloading):
    moves_shards = True

    def __init__(self, gpu: Gpu, budget: int | None) -> None:
        super().__init__(gpu.device, gpu)
        self._wanted, self.store, self._demand = budget, Store(gpu, self.pool), Demand()
        self._budget = self._find_budget()
        self.supply = Supply(_located, gpu.inward)
        self._backwards, self._backwards_per_step = 0, 1
        self._slowed: list[dict] = []
        self._room_for_state: int | None = None  # at the end of the next forward

    @property
    def gpu_room(self) -> int:
        return self._budget

    def holds(self, shard: Tensor) -> bool:
        return shard in self.store

    def settle(self, shard: Tensor) -> Tensor:
        if shard.device == self.device and shard not in self.store:
            self.store.add(shard, Kind.WEIGHT)
            # Not `_make_room`, which raises: the unsharded model may still be on the GPU.
            self.store.free(self.gpu.usage().current - int(self._budget * (1 - UNKNOWN_SHARE)))
        return shard

    def place_state(self, state: Tensor) -> Tensor:
        self.store.add(state, Kind.STATE)
        self._make_room(TEMPORARIES * self.store.largest)
        return state

    def keep_gradients(self, parameters: list[Any], shards: list[Tensor]) -> None:
        kept = [owned(shard, shard.dtype) for shard in shards]
        for shard in kept:
            self.store.add(shard, Kind.GRADIENT)
        super().keep_gradients(parameters, kept)

    def add_gradients(self, totals: list[Tensor], terms: list[Tensor]) -> None:
        for total, term in zip(totals, terms, strict=True):
            self.store.finish(total)
            if lease_of(total) is None:
                total.add_(term)
        if away := [index for index, total in enumerate(totals) if lease_of(total)]:
            self.send_gradients(_located([totals[i] for i in away]), [terms[i] for i in away], adds=True)

    def flush(self) -> None:
        super().flush()
        self.store.finish_all()

    def announce(self, inputs: Sequence[Tensor]) -> None:
        self._budget = self._find_budget()
        super().announce(inputs)
        self._demand.begin(sum(map(Tensor.numel, inputs)), torch.is_grad_enabled())

    def reach_unit(self, in_backward: bool) -> None:
        demand, usage = self._demand, self.gpu.usage()
        demand.observe(usage, self.store.on_gpu)
        need = demand.seen if demand.expected is None else demand.seen.merged(demand.expected)
        growth = self._growth(need, in_backward)
        if demand.expected is not None:
            self._arrange(need, in_backward, self._budget - usage.current - growth)
        self._make_room(growth)
        demand.resume(self.gpu.usage(), in_backward)

    def end_call(self, is_backward: bool) -> None:
        self.reach_unit(is_backward)
        self.flush()
        store, usage = self.store, self.gpu.usage()
        if is_backward:
            self._backwards += 1
            self._demand.end_backward(
                usage.current - store.on_gpu, store.here[Kind.GRADIENT] + store.away[Kind.GRADIENT]
            )
        else:
            self._demand.end_forward()
            self._demand.resume(usage, False)

    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        self._restore_kernels()
        if not self._add_state(optimizer):
            return
        self.flush()
        self._backwards, self._backwards_per_step = 0, self._backwards or self._backwards_per_step
        temporaries = 0
        for group in optimizer.param_groups:
            if group.get("fused") or (getattr(optimizer, "is_fused_by_default", False) and _leaves_choice(group)):
                continue
            # A foreach kernel makes a temporary for all parameters at once, after any new state.
            size = sum(_torch.local_of(p).nbytes for p in group["params"] if p.grad is not None)
            room = self._budget - self.gpu.usage().current - (0 if optimizer.state else 2 * size)
            if _leaves_choice(group) and (size > room or any(self.store.away)):
                self._slowed.append(group)
                group["foreach"] = False
            temporaries = max(temporaries, TEMPORARIES * self.store.largest, size * bool(group.get("foreach")))
        self._make_room(temporaries)

    def update_stages(self, rows: list[Row]) -> Iterator[list[Row]]:
        """The link would idle while the GPU updates what it holds. So some goes first, and leaves in that time."""
        surplus = 0 if self._room_for_state is None else self.store.here[Kind.STATE] - self._room_for_state
        if surplus <= 0:
            yield rows
            return
        here: list[Row] = []
        away: list[Row] = []
        for row in rows:
            (away if any(map(lease_of, row[:4])) else here).append(row)
        early, most = [], min(surplus, LINK_SHARE * sum(row[0].nbytes for row in here))
        while here and (most := most - 2 * here[-1][0].nbytes) >= 0:
            early.append(here.pop())
        yield early
        for row in early:
            for moment in row[2:4]:
                self.store.send_tensor(moment)
        yield from (here, away)

    def after_step(self, optimizer: Optimizer) -> None:
        self._restore_kernels()
        if self._add_state(optimizer):
            self.flush()
        super().after_step(optimizer)

    def _find_budget(self) -> int:
        most = usable_gpu_memory(self.gpu.capacity())
        return min(most, self._wanted or most)

    def _growth(self, need: Need, in_backward: bool) -> int:
        """What may be allocated before the next unit is reached."""
        if in_backward:
            return need.backward_growth if need.gradients else max(need.backward_growth, 2 * need.forward_growth)
        unknown = int(self._budget * UNKNOWN_SHARE) if self._demand.expected is None else 0
        return max(need.forward_growth, unknown)

    def _arrange(self, need: Need, in_backward: bool, room: int) -> None:
        """Start the moves that the next peak calls for. `room` is what can be filled at once."""
        store = self.store
        at_turn = self._budget - need.held - max(need.forward_growth, need.backward_growth)
        at_end = self._budget - need.left - need.backward_growth
        weights, gradients = (store.here[kind] + store.away[kind] for kind in (Kind.WEIGHT, Kind.GRADIENT))
        to_come = max(need.gradients - gradients, 0)

        if not in_backward:
            store.send(Kind.WEIGHT, store.here[Kind.WEIGHT] - at_turn)
            room -= store.fetch(Kind.WEIGHT, min(at_turn - store.here[Kind.WEIGHT], room))
        weights = store.here[Kind.WEIGHT] if in_backward else max(min(weights, at_turn), store.here[Kind.WEIGHT])
        self._room_for_state = at_turn - weights
        spare_at_end = at_end - weights - store.here[Kind.GRADIENT] - to_come
        spare = spare_at_end if in_backward else at_turn - weights - store.here[Kind.GRADIENT]
        store.send(Kind.STATE, store.here[Kind.STATE] - spare)
        store.send(Kind.GRADIENT, -spare)
        precedes_step = self._backwards + 1 >= self._backwards_per_step
        if self._demand.trains and (precedes_step or not in_backward):
            store.fetch(Kind.STATE, min(min(spare, spare_at_end) - store.here[Kind.STATE], room))

    def _make_room(self, nbytes: int) -> None:
        if (missing := self.gpu.usage().current + nbytes - self._budget) <= 0:
            return
        self.store.free(missing)
        if (used := self.gpu.usage().current) <= self._budget:
            return
        if self.store.host_is_full:
            raise self.host_is_full()
        if self._budget == self._wanted:  # otherwise it may yet fit in the margin
            raise ShardwiseError(
                f"Rank {dist.get_rank()}: gpu_memory is {shown_bytes(self._budget)}, but {shown_bytes(used)} cannot be "
                "offloaded. Raise it, use a smaller batch or activation checkpointing, or drop other GPU tensors, "
                "such as a state dict."
            )

    def _add_state(self, optimizer: Optimizer) -> bool:
        """Take in state that was made or loaded unseen. False if the optimizer is another model's."""
        parameters = [p for group in optimizer.param_groups for p in group["params"] if self.holds(_torch.local_of(p))]
        for parameter in parameters:
            for value in optimizer.state.get(parameter, {}).values():
                if isinstance(value, Tensor) and value.ndim and value.device == self.device:
                    self.store.add(_torch.local_of(value), Kind.STATE)
        return bool(parameters)

    def _restore_kernels(self) -> None:
        while self._slowed:
            self._slowed.pop()["foreach"] = None


def _leaves_choice(group: dict) -> bool:
    return group.get("foreach", False) is None and group.get("fused") is None


def _located(shards: Sequence[Tensor]) -> list[Tensor]:
    """As aliases, which keep the shards from moving while they are read."""
    return [lease.on_host(shard) if (lease := lease_of(shard)) else shard.detach() for shard in shards]
