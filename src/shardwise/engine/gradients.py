"""A bucket's gradients, from autograd to the shards' `.grad`."""

from collections.abc import Generator, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.engine.agreement import Sync
from shardwise.engine.link import Gradients, run_deferred_hooks
from shardwise.engine.parameter import ManagedParameter
from shardwise.layout import Layout
from shardwise.transport import Packing, Route, Transport
from shardwise.transport.packing import owned

Reduction = Generator[None, None, dict[int, Tensor]]  # pauses while each collective runs


class _Plan(NamedTuple):
    indices: list[int]
    across_shards: Packing
    across_replicas: Packing


def bits(indices: Iterable[int]) -> int:
    return sum(1 << index for index in indices)


class GradientStore:
    def __init__(
        self,
        parameters: list[ManagedParameter],
        transport: Transport,
        replicas: list[Transport],
        compute_dtype: torch.dtype,
    ) -> None:
        self._parameters, self._transport, self._replicas = parameters, transport, replicas
        self._unit, self._compute_dtype = parameters[0].unit, compute_dtype
        self._stored_dtype = parameters[0].sharded.dtype
        default = self._stored_dtype if _torch.FSDP_FOLLOWS_GRAD_DTYPE else compute_dtype
        wanted = self._unit.precision.reduce_dtype or default
        self._dtype = wanted if compute_dtype.is_floating_point else compute_dtype
        self._rank_count = parameters[0].mesh.mesh.size()
        self._plan = lru_cache(maxsize=2)(self._make_plan)  # few, since a plan may keep a buffer
        self.unreduced: dict[int, Tensor] = {}  # by parameter index: whole gradients of this rank alone
        self._partly_reduced: dict[int, Tensor] = {}  # shards that have not yet been summed over replicas

    @property
    def used(self) -> int:
        """A bit for each parameter with a gradient that has further to go."""
        if len(self.unreduced) == len(self._parameters):
            return (1 << len(self._parameters)) - 1
        return bits(self.unreduced.keys() | self._partly_reduced.keys())

    def plain(self, indices: Sequence[int], gradients: Gradients) -> dict[int, Tensor]:
        if {*map(type, gradients)} == {Tensor} and not any(map(attrgetter("is_sparse"), gradients)):
            return dict(zip(indices, map(Tensor.detach, gradients), strict=True))  # type: ignore[arg-type]
        pairs = zip(indices, gradients, strict=True)
        return {index: self._parameters[index].plain_gradient(found) for index, found in pairs if found is not None}

    def add(self, gradients: dict[int, Tensor]) -> None:
        if self.unreduced:
            self.take_ownership()
            for index in gradients.keys() & self.unreduced.keys():
                gradients[index] = self.unreduced[index].add_(gradients[index])
        self.unreduced.update(gradients)

    def take_ownership(self) -> None:
        """Make the gradients safe to keep and add to."""
        self.unreduced.update({index: owned(gradient, self._dtype) for index, gradient in self.unreduced.items()})

    def clear(self) -> None:
        self.unreduced.clear()
        self._partly_reduced.clear()

    def reduce(
        self, used: int, sync: Sync, route: Route, weight: float, only: dict[int, Tensor] | None = None
    ) -> Reduction:
        """Average the stored gradients, or `only` these, over ranks. Gives the shards that are complete."""
        plan = self._plan(used)
        source, earlier = (self.unreduced, self._partly_reduced) if only is None else (only, {})
        gradients = [source.pop(index) if index in source else self._zeros(index) for index in plan.indices]
        scale = weight / (self._unit.options.divide_factor or self._rank_count)
        # Scaling is free in a stage that writes a new buffer anyway.
        scales_first = self._transport.size > 1 or not self._replicas
        if scales_first or earlier or sync is Sync.SHARDS_ONLY:
            pending = self._transport.reduce(gradients, plan.across_shards, scale if scales_first else 1, route)
            scale = 1 if scales_first else scale
            del gradients
            if self._transport.size > 1:
                yield
            shards = pending()
        else:  # they are whole, and the replicas' sum only reads them
            shards = gradients
            del gradients
        if earlier:
            for index, shard in zip(plan.indices, shards, strict=True):
                if index in earlier:
                    shard.add_(earlier.pop(index))
        if sync is Sync.SHARDS_ONLY and self._replicas:
            earlier.update(zip(plan.indices, shards, strict=True))
            return {}
        for replicas in self._replicas:
            pending, scale = replicas.all_reduce(shards, plan.across_replicas, scale, route), 1
            del shards
            yield
            shards = pending()
        return dict(zip(plan.indices, self._as_stored(shards, plan.across_replicas), strict=True))

    def deliver(self, shards: dict[int, Tensor]) -> None:
        """Add reduced gradients to `.grad` and run the parameters' hooks."""
        new, totals, terms, receivers = {}, [], [], []
        for index, shard in shards.items():
            parameter = self._parameters[index]
            sharded = parameter.sharded
            if not sharded.requires_grad:  # frozen since the forward
                continue
            receivers.append(sharded)
            if (total := sharded.grad) is None:
                new[parameter] = shard
            else:
                totals.append(_torch.local_of(total))
                terms.append(shard)
        residence = self._unit.residence
        if new:
            residence.keep_gradients([*new], [*new.values()])
        if totals:
            residence.add_gradients(totals, terms)
        if any(map(_torch.post_accumulate_hooks, receivers)):
            residence.flush()
            run_deferred_hooks(receivers)

    def _as_stored(self, shards: list[Tensor], packing: Packing) -> list[Tensor]:
        """After the user's hook, in the parameters' own type."""
        hook, dtype = self._unit.options.all_reduce_hook, self._stored_dtype
        if hook is None and shards[0].dtype == dtype:
            return shards
        row = torch.cat([shard.reshape(-1) for shard in shards])
        if hook:
            hook(row)
        return packing.shards_in(row.to(dtype))

    def _zeros(self, index: int) -> Tensor:
        return torch.zeros(self._parameters[index].layout.shape, dtype=self._compute_dtype, device=self._unit.device)

    def _make_plan(self, used: int) -> _Plan:
        indices = [index for index in range(len(self._parameters)) if used >> index & 1]
        layouts, rank = [self._parameters[index].layout for index in indices], self._transport.rank
        shards = [Layout(layout.shard_shape(rank), ranks=1) for layout in layouts]
        first_result = self._dtype if self._replicas else self._stored_dtype
        last_result = self._stored_dtype if len(self._replicas) == 1 else self._dtype
        return _Plan(
            indices, Packing(layouts, rank, self._dtype, first_result), Packing(shards, 0, self._dtype, last_result)
        )
