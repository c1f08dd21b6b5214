"""Gathers and reduces in flight: asks the other ranks for them, and carries out what was agreed."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardwise.channel import Channel
from shardwise.engine.agreement import Agreement, Gather, Op, Ready, Sync
from shardwise.engine.bucket import Bucket
from shardwise.engine.gradients import Reduction, bits
from shardwise.engine.joining import job_turn
from shardwise.engine.parameter import Exposure
from shardwise.engine.unit import Unit
from shardwise.mesh import is_capturing
from shardwise.transport import Route

CACHED_BYTES = 1 << 22


class Traffic:
    def __init__(self, channel: Channel, device: torch.device) -> None:
        self.agreement = Agreement(channel, self)
        self.buckets: weakref.WeakValueDictionary[int, Bucket] = weakref.WeakValueDictionary()
        self._lags = channel.crosses_hosts  # acting on a round one unit after posting it hides the wait for it
        self._spare: dict[Unit, None] = {}  # gathered ahead or for another rank; oldest first
        self._most_spare = self.lookahead + 1
        self._lingering: list[Unit] = []
        self._reductions: list[tuple[Bucket, Reduction]] = []
        self._optimizer_steps: int | None = None
        self.route = Route.FEW_CALLS  # agreed for each root call
        self.host_is_slower = True  # than the GPU, in the last backward
        self._device, self.turn = device, job_turn()
        self._reduces_reached: deque[torch.Event] = deque(maxlen=4)

    @property
    def lookahead(self) -> int:
        return 1 + self._lags

    def add(self, buckets: Sequence[Bucket]) -> None:
        self.buckets.update({bucket.number: bucket for bucket in buckets})
        # CPU ranks keep an uneven pace too. But small gradients are better reduced while they are still in the cache.
        is_large = sum(full.nbytes for bucket in buckets for full in bucket.weights.full) > CACHED_BYTES * len(buckets)
        self._lags |= self._device.type == "cpu" and (is_large or any(bucket.weights.needs_peers for bucket in buckets))

    def hold(self, units: Sequence[Unit]) -> None:
        """Keep `units` from being freed until `release`."""
        for unit in units:
            unit.users, unit.pinned = unit.users + 1, False
            self._spare.pop(unit, None)
        self._free_lingering()

    def release(self, unit: Unit, *, keep: bool = False, linger: bool = False, keep_nearby: bool = False) -> None:
        """`keep` lasts until the root call ends; `linger`, until the next `hold`."""
        unit.users -= 1
        if linger and not keep:
            self._lingering.append(unit)
        elif not keep:
            self._free_unless_wanted(unit, keep_nearby)

    def fetch(
        self, units: Sequence[Unit], upcoming: Sequence[Unit], finished: Sequence[Bucket], in_backward: bool
    ) -> None:
        """Start gathering `units` now and `upcoming` soon, and offer the gradients of `finished`."""
        agreement = self.agreement
        through, asks = agreement.posted, []
        self._most_spare = max(self._most_spare, len(upcoming) + 1)
        for unit in (*units, *upcoming):
            for bucket in unit.buckets:
                if bucket.fresh or bucket.asked_in_round:
                    continue
                if bucket.weights.needs_peers:
                    asks.append(Gather(bucket.number, in_backward and bucket.has_nearby_copy))
                    bucket.asked_in_round = agreement.posted + len(asks)
                elif unit in units:
                    self._start_gather(bucket, False)
                elif unit.residence.offloads:
                    self.gather(bucket.number, False)
        if asks or finished:
            agreement.propose(asks, [self._offer(bucket) for bucket in finished])
        if self._lags:
            agreement.settle(max([through, *(bucket.asked_in_round for unit in units for bucket in unit.buckets)]))
        else:
            agreement.settle(agreement.posted)

    def expose(self, units: Sequence[Unit]) -> None:
        """Wait for fetched units and let their modules see them."""
        for unit in units:
            for bucket in unit.buckets:
                bucket.weights.wait()
            unit.expose(Exposure.GATHERED)

    def expire(self, unit: Unit) -> None:
        """Distrust what an earlier call gathered, unless the user asked to keep it and the shards are unchanged."""
        for bucket in unit.buckets:
            bucket.has_nearby_copy = False
            if bucket.fresh and (bucket.stamp is None or bucket.stamp != self._stamp(bucket)):
                bucket.fresh = False

    def reduce_now(self, bucket: Bucket, gradients: dict[int, Tensor]) -> dict[int, Tensor]:
        used = self.agreement.vote(Op.RETURN_GRADIENTS, bucket.number, bits(gradients))
        self._drain()
        if not used:
            return {}
        reduction = bucket.gradients.reduce(used, Sync.EVERYWHERE, self.route, self.turn.weight, only=gradients)
        while (shards := _advance(reduction)) is None:
            pass
        bucket.unit.residence.flush()  # autograd may add to a gradient that is moving
        return {index: shard.to(bucket.unit.residence.device) for index, shard in shards.items()}

    def end(self) -> None:
        self.agreement.end()
        self._drain()
        self._free_extras()
        self._most_spare = self.lookahead + 1
        if self._reduces_reached:  # if the GPU has kept up to within a few units, it has been waiting for the host
            self.host_is_slower = self._reduces_reached[0].query()
            self._reduces_reached.clear()

    def fail(self) -> None:
        """Tell the other ranks, and finish the collectives already agreed on, as they will."""
        try:
            self.agreement.fail()
        finally:
            reductions, self._reductions = self._reductions, []
            for bucket in self.buckets.values():
                bucket.asked_in_round = 0
            if not self.agreement.lost:
                while reductions:
                    reductions = [entry for entry in reductions if _advance(entry[1]) is None]
                self._free_extras()

    # What the agreement calls, in the same order on every rank.

    def gather(self, bucket: int, from_nearby: bool) -> None:
        agreed = self.buckets[bucket]
        unit = agreed.unit
        if not unit.users and not agreed.fresh:
            self._spare.pop(unit, None)
            while len(self._spare) >= self._most_spare:
                self._free_spare(next(iter(self._spare)))
            self._spare[unit] = None
        self._start_gather(agreed, from_nearby)

    def reduce(self, bucket: int, sync: Sync, used: int) -> None:
        if not used:
            return
        agreed = self.buckets[bucket]
        if agreed.weights.needs_peers and self._device.type != "cpu" and not is_capturing(self._device):
            self._reduces_reached.append(torch.accelerator.current_stream(self._device.index).record_event())
        # Earlier reductions move on a stage first, so each overlaps with a unit's backward and then frees its memory.
        self._reductions = [entry for entry in self._reductions if not self._step(*entry)]
        reduction = agreed.gradients.reduce(used, sync, self.route, self.turn.weight)
        if not self._step(agreed, reduction):
            self._reductions.append((agreed, reduction))

    def name_of(self, bucket: int) -> str:
        return self.buckets[bucket].unit.name if bucket in self.buckets else "a model that this rank has deleted"

    def _offer(self, bucket: Bucket) -> Ready:
        sync = bucket.unit.options.sync
        if sync is Sync.NOWHERE:
            bucket.gradients.take_ownership()
        return Ready(bucket.number, sync, bucket.gradients.used)

    def _start_gather(self, bucket: Bucket, from_nearby: bool) -> None:
        unit = bucket.unit
        bucket.stamp = self._stamp(bucket) if unit.pinned or not unit.options.reshard_after_backward else None
        bucket.start_gather(Route.NEARBY if from_nearby else self.route)

    def _stamp(self, bucket: Bucket) -> object:
        if self._optimizer_steps is None:  # fused and foreach optimizers leave DTensors' versions unchanged
            self._optimizer_steps = 0
            register_optimizer_step_post_hook(self._count_optimizer_step)
        return self._optimizer_steps, bucket.versions()

    def _count_optimizer_step(self, *_: Any) -> None:
        self._optimizer_steps = (self._optimizer_steps or 0) + 1

    def _step(self, bucket: Bucket, reduction: Reduction) -> bool:
        if (shards := _advance(reduction)) is None:
            return False
        bucket.gradients.deliver(shards)
        return True

    def _drain(self) -> None:
        while self._reductions:
            self._reductions = [entry for entry in self._reductions if not self._step(*entry)]

    def _free_extras(self) -> None:
        self._free_lingering()
        for unit in list(self._spare):
            self._free_spare(unit)

    def _free_lingering(self) -> None:
        while self._lingering:
            self._free_unless_wanted(self._lingering.pop())

    def _free_spare(self, unit: Unit) -> None:
        del self._spare[unit]
        self._free_unless_wanted(unit)

    def _free_unless_wanted(self, unit: Unit, keep_nearby: bool = False) -> None:
        if not unit.held and not unit.pinned:
            unit.free(keep_nearby)


def _advance(reduction: Reduction) -> dict[int, Tensor] | None:
    """Run one stage; gives the result after the last."""
    try:
        next(reduction)
    except StopIteration as end:
        return end.value or {}
    return None
