"""When each unit is gathered, freed and reduced in backward.

Autograd numbers its nodes as the forward creates them and runs them from the highest down. So a unit's backward
begins at a node of its outputs, and is over once backward reaches a node older than the unit's forward.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.engine import borrowing
from shardwise.engine.bucket import Bucket
from shardwise.engine.link import Gradients
from shardwise.engine.root_calls import AutogradRun, RootCall, RootCalls
from shardwise.engine.traffic import Traffic
from shardwise.engine.tree import Tree
from shardwise.engine.unit import Unit, Use
from shardwise.errors import ShardwiseError


class Backward:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self.calls = RootCalls(traffic, self._on_gradients)

    def watch(self, use: Use, output_nodes: Sequence[Any]) -> None:
        for node in output_nodes:
            node.register_prehook(partial(self._enter, use, _torch.node_number(node)))

    def join(self, unit: Unit) -> RootCall:
        """The root call of the running backward, which this opens if it is the first to be heard of it."""
        self.calls.forget_failed_backward(in_backward=True)
        call, run_id = self.calls.current or self.calls.begin_backward(unit), _torch.current_backward_id()
        for needed in unit.needs:
            if needed.tree is not None and needed.tree.is_bound and needed.tree not in call.trees:
                call.add(needed.tree)
                _watch_if_needed(needed.tree)
        if not call.runs or call.runs[-1].id != run_id:
            callback = partial(self._leave_run, call)  # only autograd keeps it alive
            call.runs.append(AutogradRun(run_id, weakref.ref(callback, self.calls.on_run_dropped)))
            _torch.after_backward(callback)
        return call

    def reach(self, call: RootCall, unit: Unit, node_number: int, gathers: bool = True) -> None:
        """Backward has come down to this node, where it needs `unit`, which the caller holds."""
        self._close_uses_after(call, node_number)
        upcoming = unit.options.backward_prefetch or unit.followers("next_in_backward", self._traffic.lookahead)
        upcoming = [later for later in upcoming if later.options.unshard_in_backward]
        self.calls.fetch(call, unit.needs if gathers else (), upcoming, _take_finished(call))

    def _enter(self, use: Use, node_number: int, _: Any) -> None:
        unit = use.unit
        with self.calls.abort_on_error:
            call = self.join(unit)
            if use in call.runs[-1].open_uses:
                return
            if use.buckets is not unit.buckets:
                raise ShardwiseError(
                    f"The parameters of {unit.name} were replaced between this forward and its backward. "
                    "Load or move the model before the forward."
                )
            # Only here does grad mode tell of create_graph; a use may be closed by a recomputation.
            call.runs[-1].open_uses[use] = _torch.next_node_number() if torch.is_grad_enabled() else None
            self._traffic.hold(unit.needs)
            self._traffic.agreement.doing = f"in the backward of {unit.name}"
            self.reach(call, unit, node_number, unit.options.unshard_in_backward)
            unit.hide_if_lent()

    def _on_gradients(self, bucket: Bucket, indices: Sequence[int], gradients: Gradients) -> Gradients | None:
        with self.calls.abort_on_error:
            call = self.join(bucket.unit)
            found = {} if self._traffic.turn.is_repeat else bucket.gradients.plain(indices, gradients)
            if not _torch.backward_accumulates_everywhere() or bucket.has_gradient_hooks():
                # `autograd.grad`, `backward(inputs=)` and `register_hook` need the result to pass through autograd.
                return self._through_autograd(bucket, indices, found, gradients)
            bucket.gradients.add(found)
            call.maybe_finished[bucket] = None
            call.offered.discard(bucket)
            if len(call.runs) == 1:
                bucket.ran_in_backward = call.runs[0].id
                if bucket.unit.options.bucket_bytes:
                    self.calls.fetch(call, (), finished=_take_finished(call))
        return None

    def _through_autograd(
        self, bucket: Bucket, indices: Sequence[int], found: dict[int, Tensor], gradients: Gradients
    ) -> Gradients:
        if any(gradient is not None and gradient.requires_grad for gradient in gradients):
            raise ShardwiseError(
                f"The gradients of the sharded parameters of {bucket.unit.name} cannot be differentiated again. "
                "Use create_graph=True only for gradients with respect to inputs."
            )
        shards = self._traffic.reduce_now(bucket, found)
        return [_torch.wrap(shards[i], bucket.parameters[i].spec) if i in shards else None for i in indices]

    def _leave_run(self, call: RootCall) -> None:
        with self.calls.abort_on_error:
            self._close_uses_after(call, -1)
            call.runs.pop()
            if call.runs:
                return
            buckets = (bucket for tree in call.trees for unit in reversed(tree.units) for bucket in unit.buckets)
            self.calls.fetch(call, (), finished=[b for b in buckets if b not in call.offered and b.gradients.used])
            if call.is_backward:
                self.calls.end(call)

    def _close_uses_after(self, call: RootCall, node_number: int) -> None:
        open_uses = call.runs[-1].open_uses
        for use in [use for use in open_uses if use.first_node > node_number]:
            is_foreseen = _follow_orders(use, recorded_from := open_uses.pop(use))
            use.unit.recomputes_due -= len(call.runs) > 1
            for unit in use.unit.needs:
                if not is_foreseen or (unit.keeps_after_forward and recorded_from is not None):
                    unit.held_from = -1
                elif unit.held_from is not None and use.first_node <= unit.held_from and not call.leaves_graph:
                    unit.held_from = None
                self._traffic.release(unit, keep=not unit.options.reshard_after_backward)
                call.maybe_finished.update(dict.fromkeys(unit.buckets))


def _watch_if_needed(tree: Tree) -> None:
    """A recomputed forward may borrow what the first one did, or what an earlier backward has put back to rest."""
    if tree.has_lent:
        borrowing.watch(tree.shards)
        for unit in tree.units:
            unit.hide_if_lent()
    elif borrowing.is_watching(tree.shards):  # so this follows a forward, which borrowed nothing
        borrowing.stop_watching(tree.shards)
    else:
        borrowing.watch(tree.shards)


def _follow_orders(use: Use, first_node: int | None) -> bool:
    """With create_graph, the use's backward has saved its weights for another. False if no hook will warn of that."""
    history = use.unit.tree and use.unit.tree.history
    if history and not _torch.backward_keeps_graph():
        history.forget_second_order(use)
    if first_node is None:
        return True
    recorded = Use(use.unit, first_node, use.buckets, _torch.next_node_number())
    return bool(history and history.add_second_order(recorded, use))


def _take_finished(call: RootCall) -> list[Bucket]:
    """The buckets that will get no more gradients in this backward."""
    if len(call.runs) != 1:  # only the outermost run knows what is still to come
        return []
    finished = [bucket for bucket in call.maybe_finished if _is_finished(bucket, call)]
    call.maybe_finished.clear()
    return finished


def _is_finished(bucket: Bucket, call: RootCall) -> bool:
    unit, ran = bucket.unit, bucket.ran_in_backward == call.runs[0].id
    if bucket in call.offered or not (ran or bucket.gradients.unreduced) or unit.recomputes_due > 0:
        return False
    if unit.users:  # a reentrant checkpoint inside the unit may add more
        return ran and unit.options.bucket_bytes is not None
    return ran or bucket.node is None or not _torch.backward_will_run(bucket.node)
