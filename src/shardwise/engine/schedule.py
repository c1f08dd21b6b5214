"""When each unit is gathered and freed in forward, and by `unshard`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.channel import open_channel
from shardwise.engine import lost_writes
from shardwise.engine.backward import Backward
from shardwise.engine.entries import History
from shardwise.engine.parameter import Exposure, ManagedParameter
from shardwise.engine.root_calls import RootCall
from shardwise.engine.traffic import Traffic
from shardwise.engine.tree import Tree, tree_of
from shardwise.engine.unit import Unit, Use
from shardwise.errors import ShardwiseError
from shardwise.mesh import job_table
from shardwise.settings import Settings


def schedule_for(tree: Tree) -> "Schedule":
    """All models on the same ranks share a schedule, since one backward may pass through several."""
    if tree.schedule is None:
        device, forced = tree.root.device, Settings.from_environment().channel
        table, key = job_table(), ("schedule", tree.ranks, device, forced)
        if key not in table:
            table[key] = Schedule(Traffic(open_channel(tree.mesh.groups, device, forced), device))
        tree.schedule = table[key]
    return tree.schedule


class Schedule:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._backward = traffic, Backward(traffic)
        self.calls, self.agreement = self._backward.calls, traffic.agreement
        self._lent: list[tuple[str, Tensor]] = []  # names, and stand-ins that share the copies' versions

    @property
    def is_in_forward(self) -> bool:
        """Or in one that backward is recomputing."""
        call = self.calls.current
        return call is not None and (torch.is_grad_enabled() or not call.runs)

    def enter_forward(self, unit: Unit) -> tuple[Use, bool]:
        """Gather the unit. Also says whether this opened a root call, which `leave_forward` must then end."""
        with self.calls.abort_on_error:
            call, is_root_call = self._hold(unit)
            self._traffic.agreement.doing = f"in the forward of {unit.name}"
            if call.runs:  # activation checkpointing is recomputing it
                self._backward.reach(call, unit, _torch.current_node_number())
            else:
                if call.last_entered is not None:
                    call.last_entered.next_in_forward = unit
                call.last_entered = unit
                upcoming = unit.options.forward_prefetch or unit.followers("next_in_forward", self._traffic.lookahead)
                self.calls.fetch(call, unit.needs, upcoming)
            use = Use(unit, _torch.next_node_number(), unit.buckets)
            if not call.runs:
                use.fingerprints = lost_writes.fingerprints_if_due(unit)
        return use, is_root_call

    def leave_forward(
        self, use: Use, output_nodes: Sequence[Any], input_nodes: Sequence[Any], is_root_call: bool
    ) -> None:
        unit, call = use.unit, self.calls.current
        if call is None:  # given up on by an error that the model caught
            return
        if use.fingerprints:
            with self.calls.abort_on_error:
                before, use.fingerprints = use.fingerprints, None
                lost_writes.refuse_changed_values(unit, before)
        self._backward.watch(use, output_nodes)
        recomputes, records = bool(call.runs), torch.is_grad_enabled()
        # Without gradients inside a call that has them, this may be a reentrant checkpoint's first pass.
        may_recompute = call.leaves_graph and not records
        if output_nodes and not recomputes:
            tree = tree_of(unit)
            tree.history = tree.history or History(len(tree.units), self._backward.watch)
            tree.history.add(use, output_nodes, input_nodes if call.last_entered is unit else None)
        if not recomputes and (output_nodes or may_recompute):
            unit.next_in_backward, call.last_left = call.last_left, unit
            unit.recomputes_due += may_recompute
        has_recorded = _torch.next_node_number() != use.first_node  # `generate` turns recording off inside itself
        for needed in unit.needs:
            keep = needed.keeps_after_forward and not recomputes
            if (keep or not output_nodes) and has_recorded and records and not recomputes and not needed.held:
                needed.held_from = use.first_node
            linger = recomputes or (len(needed.modules) > 1 and not needed.nearby_size)
            keep_nearby = call.leaves_graph and needed.nearby_size is not None
            self._traffic.release(needed, keep=keep, linger=linger, keep_nearby=keep_nearby)
            if needed.exposure is Exposure.GATHERED and not (recomputes or needed.users):
                # The weights may stay, but what runs next must borrow them: nothing would guard its backward.
                needed.expose(Exposure.SHARDS)
                if keep or needed.held:
                    call.kept[needed] = None
        if recomputes:
            unit.hide_if_lent()
        if is_root_call:
            assert call.last_entered is not None
            call.last_entered.next_in_forward = None
            with self.calls.abort_on_error:
                self._refuse_changed_copies()
                for tree in call.trees:
                    for member in () if tree.forwards % lost_writes.FORWARDS_PER_CHECK else tree.units:
                        lost_writes.refuse_marked_weights(member)
                    tree.forwards += 1
                self.calls.end(call)

    def abandon_forward(self, use: Use, is_root_call: bool) -> None:
        """The forward raised. That ends the call only if nothing inside the model catches it."""
        if is_root_call:
            self._lent.clear()
            self.calls.abort()
        elif self.calls.current is not None:
            for needed in use.unit.needs:
                self._traffic.release(needed, linger=True)

    def borrow(self, parameter: ManagedParameter) -> Tensor:
        """A whole copy, since what uses it will outlast the gathered weights."""
        unit = parameter.unit
        with self.calls.abort_on_error:
            before = unit.exposure
            call, is_root_call = self._hold(unit)
            self._traffic.agreement.doing, tree_of(unit).has_lent = f"reading '{parameter.name}'", True
            unit.is_lent_in_forward |= call.leaves_graph and not is_root_call
            self.calls.fetch(call, [unit])
            copy = next(bucket for bucket in unit.buckets if parameter in bucket.parameters).gathered(parameter).clone()
            for needed in unit.needs:
                self._traffic.release(needed, linger=True)
            unit.expose(before if unit.users or unit.held or unit.pinned else Exposure.SHARDS)
            if is_root_call:
                self.calls.end(call)
            elif not call.runs and not copy.is_inference() and not parameter.is_split:
                self._lent.append((parameter.name, stand_in := copy.detach()))
                stand_in.data = copy.new_empty(0)
        return copy

    def unshard(self, unit: Unit) -> None:
        """Start gathering the unit, to stay until its next forward or `reshard`."""
        with self.calls.abort_on_error:
            call, is_root_call = self._hold(unit)
            for needed in unit.needs:
                needed.pinned = True
            self._traffic.fetch(unit.needs, (), (), in_backward=False)
            for needed in unit.needs:
                self._traffic.release(needed, keep=True)
            if is_root_call:
                self.calls.end(call)

    def finish_unshard(self, unit: Unit) -> None:
        self._traffic.expose([needed for needed in unit.needs if needed.pinned])

    def _refuse_changed_copies(self) -> None:
        lent, self._lent = self._lent, []
        if changed := [name for name, stand_in in lent if _torch.version_of(stand_in)]:
            raise ShardwiseError(
                f"The forward changed a gathered copy of '{changed[0]}', which leaves the parameter as it was. "
                "Change it outside the forward, or in place through its `.data`."
            )

    def _hold(self, unit: Unit) -> tuple[RootCall, bool]:
        """The root call that the unit is now part of, and whether it has just begun."""
        in_backward = _torch.current_backward_id() != -1
        self.calls.forget_failed_backward(in_backward)
        is_root_call = self.calls.current is None and not in_backward
        call = self._backward.join(unit) if in_backward else self.calls.current or self.calls.begin_forward(unit)
        for needed in unit.needs:
            if (tree := tree_of(needed)) not in call.trees:
                if schedule_for(tree) is not self:
                    raise ShardwiseError(f"{unit.name} shares a parameter with a model on other ranks. Untie them.")
                self.calls.include(call, tree)
        self._traffic.hold(unit.needs)
        return call, is_root_call
