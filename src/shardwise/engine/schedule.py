"""When each unit is gathered, freed and reduced, as forward and backward pass through the model.

Autograd numbers its nodes as the forward creates them and runs them from the highest down. So a unit's backward
begins at a node of its outputs, and is over once backward reaches a node older than the unit's forward.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.channel import open_channel
from shardwise.engine.agreement import Op
from shardwise.engine.broadcast import broadcast
from shardwise.engine.bucket import Bucket, group_parameters
from shardwise.engine.claiming import buffers_of
from shardwise.engine.link import Gradients
from shardwise.engine.parameter import Exposure
from shardwise.engine.traffic import Traffic
from shardwise.engine.tree import Tree, tree_of
from shardwise.engine.unit import Unit
from shardwise.errors import ShardwiseError
from shardwise.mesh import job_table
from shardwise.settings import Settings
from shardwise.transport import Route

_NEEDS_BINDING, _MAY_DIVERGE, _HOST_IS_SLOWER = 1, 2, 4  # flags in the vote that opens a call


@dataclass(eq=False, slots=True)
class Use:
    """One forward of a unit."""

    unit: Unit
    first_node: int
    buckets: list[Bucket]


@dataclass(eq=False)
class _Backward:
    """One run of the autograd engine. Reentrant checkpoints nest them."""

    id: int
    callback: weakref.ref  # dead if the run raised
    open_uses: list[Use] = field(default_factory=list)


@dataclass(eq=False)
class _RootCall:
    is_backward: bool
    records_graph: bool
    trees: dict[Tree, None] = field(default_factory=dict)
    backwards: list[_Backward] = field(default_factory=list)
    maybe_finished: dict[Bucket, None] = field(default_factory=dict)
    offered: set[Bucket] = field(default_factory=set)
    last_entered: Unit | None = None
    last_left: Unit | None = None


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
        self._traffic, self._agreement = traffic, traffic.agreement
        self._call: _RootCall | None = None
        self._abort_on_error = _OnError(self.abort)
        self._aborting = threading.Lock()
        self._tree_numbers, self._bucket_numbers = itertools.count(1), itertools.count(1)

    # Forward

    def enter_forward(self, unit: Unit) -> tuple[Use, bool]:
        """Gather the unit. Also says whether this opened a root call, which `leave_forward` must then end."""
        recomputes = _torch.current_backward_id() != -1
        with self._abort_on_error:
            self._forget_failed_backward(recomputes)
            is_root_call = self._call is None and not recomputes
            if recomputes:
                self._join_backward(unit)
            call = self._call or self._begin_forward(unit)
            self._include(unit)
            self._traffic.hold(unit.needs)
            self._agreement.doing = f"in the forward of {unit.name}"
            if recomputes:
                self._close_uses_after(_torch.current_node_number())
                self._fetch(unit.needs, self._upcoming_in_backward(unit))
            else:
                if call.last_entered is not None:
                    call.last_entered.next_in_forward = unit
                call.last_entered = unit
                self._fetch(unit.needs, unit.options.forward_prefetch or self._follow(unit, "next_in_forward"))
        return Use(unit, _torch.next_node_number(), unit.buckets), is_root_call

    def leave_forward(self, use: Use, output_nodes: Sequence[Any], is_root_call: bool) -> None:
        unit, call = use.unit, self._call
        if call is None:  # given up on by an error that the model caught
            return
        for node in output_nodes:
            node.register_prehook(_BackwardEntry(self, use, _torch.node_number(node)))
        recomputes = bool(call.backwards)
        # Without gradients inside a call that has them, this may be a reentrant checkpoint's first pass.
        may_recompute = call.records_graph and not torch.is_grad_enabled()
        if not recomputes and (output_nodes or may_recompute):
            unit.next_in_backward, call.last_left = call.last_left, unit
            unit.recomputes_due += may_recompute
        hides_outputs = not output_nodes and not may_recompute and _torch.next_node_number() != use.first_node
        for needed in unit.needs:
            keep = needed.keeps_after_forward and not recomputes
            if (keep or hides_outputs) and not needed.held and not recomputes and torch.is_grad_enabled():
                needed.held_from = use.first_node
            linger = recomputes or (len(needed.modules) > 1 and not needed.nearby_size)
            keep_nearby = call.records_graph and needed.nearby_size is not None
            self._traffic.release(needed, keep=keep, linger=linger, keep_nearby=keep_nearby)
        if is_root_call:
            with self._abort_on_error:
                self._end()

    def abandon_forward(self, use: Use, is_root_call: bool) -> None:
        """The forward raised. That ends the call only if nothing inside the model catches it."""
        if is_root_call:
            self.abort()
        elif self._call is not None:
            for needed in use.unit.needs:
                self._traffic.release(needed, linger=True)

    def unshard(self, unit: Unit) -> None:
        """Start gathering the unit, to stay until its next forward or `reshard`."""
        with self._abort_on_error:
            self._forget_failed_backward(_torch.current_backward_id() != -1)
            is_root_call = self._call is None
            if is_root_call:
                self._begin_forward(unit)
            self._include(unit)
            self._traffic.hold(unit.needs)
            for needed in unit.needs:
                needed.pinned = True
            self._traffic.fetch(unit.needs, (), (), in_backward=False)
            for needed in unit.needs:
                self._traffic.release(needed, keep=True)
            if is_root_call:
                self._end()

    def finish_unshard(self, unit: Unit) -> None:
        self._traffic.expose([needed for needed in unit.needs if needed.pinned])

    # Backward

    def enter_backward(self, use: Use, node_number: int) -> None:
        unit = use.unit
        with self._abort_on_error:
            backward = self._join_backward(unit)
            if use in backward.open_uses:
                return
            if use.buckets is not unit.buckets:
                raise ShardwiseError(
                    f"The parameters of {unit.name} were replaced between this forward and its backward. "
                    "Load or move the model before the forward."
                )
            backward.open_uses.append(use)
            self._traffic.hold(unit.needs)
            self._agreement.doing = f"in the backward of {unit.name}"
            self._close_uses_after(node_number)
            self._fetch(unit.needs if unit.options.unshard_in_backward else (), self._upcoming_in_backward(unit))

    def _on_gradients(self, bucket: Bucket, indices: Sequence[int], gradients: Gradients) -> Gradients | None:
        with self._abort_on_error:
            backward, call = self._join_backward(bucket.unit), self._root_call
            found = bucket.gradients.plain(indices, gradients)
            if not _torch.backward_accumulates_everywhere() or bucket.has_gradient_hooks():
                # `autograd.grad`, `backward(inputs=)` and `register_hook` need the result to pass through autograd.
                return self._through_autograd(bucket, indices, found, gradients)
            bucket.gradients.add(found)
            call.maybe_finished[bucket] = None
            call.offered.discard(bucket)
            if backward is call.backwards[0]:
                bucket.ran_in_backward = backward.id
                if bucket.unit.options.bucket_bytes:
                    self._fetch((), ())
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

    def _join_backward(self, unit: Unit) -> _Backward:
        self._forget_failed_backward(True)
        call, current = self._call or self._begin_backward(unit), _torch.current_backward_id()
        for needed in unit.needs:
            if needed.tree is not None and needed.tree.is_bound:
                call.trees.setdefault(needed.tree)
        if not call.backwards or call.backwards[-1].id != current:
            callback = self._leave_backward  # a new bound method, which only the engine will keep alive
            call.backwards.append(_Backward(current, weakref.ref(callback, self._on_backward_dropped)))
            _torch.after_backward(callback)
        return call.backwards[-1]

    def _leave_backward(self) -> None:
        with self._abort_on_error:
            call = self._root_call
            self._close_uses_after(-1)
            call.backwards.pop()
            if not call.backwards:
                buckets = [bucket for tree in call.trees for unit in reversed(tree.units) for bucket in unit.buckets]
                self._offer([bucket for bucket in buckets if bucket not in call.offered and bucket.gradients.used])
                if call.is_backward:
                    self._end()

    def _close_uses_after(self, node_number: int) -> None:
        call = self._root_call
        open_uses = call.backwards[-1].open_uses
        for use in [use for use in open_uses if use.first_node > node_number]:
            open_uses.remove(use)
            use.unit.recomputes_due -= len(call.backwards) > 1
            for unit in use.unit.needs:
                if torch.is_grad_enabled():  # with create_graph, this backward has saved the weights for another
                    unit.held_from = -1
                elif unit.held_from is not None and use.first_node <= unit.held_from:
                    unit.held_from = None
                self._traffic.release(unit, keep=not unit.options.reshard_after_backward)
                call.maybe_finished.update(dict.fromkeys(unit.buckets))

    def _take_finished(self) -> list[Bucket]:
        """The buckets that will get no more gradients in this backward."""
        call = self._root_call
        if len(call.backwards) != 1:  # only the outermost run knows what is still to come
            return []
        finished = [bucket for bucket in call.maybe_finished if self._is_finished(bucket, call)]
        call.maybe_finished.clear()
        call.offered.update(finished)
        return finished

    def _is_finished(self, bucket: Bucket, call: _RootCall) -> bool:
        unit, ran = bucket.unit, bucket.ran_in_backward == call.backwards[0].id
        if bucket in call.offered or not bucket.gradients.unreduced or unit.recomputes_due > 0:
            return False
        if unit.users:  # a reentrant checkpoint inside the unit may add more
            return ran and unit.options.bucket_bytes is not None
        return ran or bucket.node is None or not _torch.backward_will_run(bucket.node)

    def _offer(self, buckets: list[Bucket]) -> None:
        self._root_call.offered.update(buckets)
        self._traffic.fetch((), (), buckets, in_backward=True)

    def _upcoming_in_backward(self, unit: Unit) -> list[Unit]:
        upcoming = unit.options.backward_prefetch or self._follow(unit, "next_in_backward")
        return [later for later in upcoming if later.options.unshard_in_backward]

    # Root calls

    def abort(self) -> None:
        """Give up the current call, on all ranks, and go back to rest."""
        call, self._call = self._call, None
        if call is None:
            return
        units = [unit for tree in call.trees for unit in tree.units]
        with contextlib.suppress(RuntimeError):  # the first error is the one to report
            self._traffic.fail()
        for unit in units:
            unit.users = unit.recomputes_due = 0
            unit.expose(Exposure.SHARDS)
            if call.is_backward:
                for bucket in unit.buckets:
                    bucket.gradients.clear()
            if not self._agreement.lost and (call.is_backward or not unit.held):
                with contextlib.suppress(RuntimeError):
                    unit.free()

    @property
    def _root_call(self) -> _RootCall:
        assert self._call is not None
        return self._call

    def _forget_failed_backward(self, in_backward: bool) -> None:
        """A GPU's autograd thread may drop a failed backward a moment after the caller has seen the error."""
        with self._aborting:
            if self._call and self._call.backwards and not in_backward:
                self.abort()

    def _on_backward_dropped(self, callback: weakref.ref) -> None:
        """The only sign that a backward raised is that autograd drops its final callback without calling it."""
        with self._aborting:
            if self._call and any(backward.callback is callback for backward in self._call.backwards):
                self.abort()

    def _begin_forward(self, unit: Unit) -> _RootCall:
        self._call = call = _RootCall(is_backward=False, records_graph=torch.is_grad_enabled())
        tree = tree_of(unit)
        self._agreement.doing = f"starting the forward of {unit.name}"
        self._agreement.prepare()
        flags = self._begin(Op.FORWARD, tree.number, tree.needs_binding() * _NEEDS_BINDING, tree)
        self._get_ready(tree, bool(flags & _NEEDS_BINDING))
        for member in tree.units:
            if member.options.broadcasts_buffers:
                broadcast(buffers_of(member), member.mesh)
        return call

    def _begin_backward(self, unit: Unit) -> _RootCall:
        self._call = _RootCall(is_backward=True, records_graph=torch.is_grad_enabled())
        self._agreement.doing = f"starting the backward of {unit.name}"
        self._begin(Op.BACKWARD, 0, 0, tree_of(unit))
        return self._call

    def _begin(self, op: Op, subject: int, flags: int, tree: Tree) -> int:
        flags |= _MAY_DIVERGE * (not tree.root.options.static_graph) | _HOST_IS_SLOWER * self._traffic.host_is_slower
        flags = self._agreement.begin(op, subject, flags)
        self._traffic.route = Route.FEW_CALLS if flags & _HOST_IS_SLOWER else Route.FEW_COPIES
        self._agreement.static = not flags & _MAY_DIVERGE or len(self._agreement.channel.ranks) == 1
        return flags

    def _include(self, unit: Unit) -> None:
        """Get another model ready, if this call reaches one."""
        for needed in unit.needs:
            if (tree := tree_of(needed)) not in self._root_call.trees:
                if schedule_for(tree) is not self:
                    raise ShardwiseError(f"{unit.name} shares a parameter with a model on other ranks. Untie them.")
                if binds := tree.needs_binding():
                    self._agreement.vote(Op.SET_UP, tree.number, 0)
                self._get_ready(tree, binds)

    def _get_ready(self, tree: Tree, binds: bool) -> None:
        self._root_call.trees[tree] = None
        pinned, device = [unit for unit in tree.units if unit.pinned], tree.root.device
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        if binds:
            self._bind(tree)
        for unit in tree.units:
            self._traffic.expire(unit)
            for bucket in unit.buckets:
                if bucket.needs_link(stream):
                    unit.expose(Exposure.SHARDS)
                    with torch.inference_mode(False):
                        bucket.link(stream)
        if pinned:
            for unit in pinned:
                unit.pinned = True
            self._fetch(pinned, ())

    def _bind(self, tree: Tree) -> None:
        tree.check_alike(self._agreement.channel)
        settings = Settings.from_environment()
        with torch.inference_mode(False), torch.no_grad():
            for unit in tree.units:
                unit.free()
                if any(bucket.gradients.used for bucket in unit.buckets):
                    raise ShardwiseError(
                        f"The parameters of {unit.name} were replaced while it held unsynchronized gradients. "
                        "Finish the accumulation first, or drop it with reset_iter_state()."
                    )
                groups = group_parameters(unit)
                unit.buckets = [Bucket(next(self._bucket_numbers), g, settings, self._on_gradients) for g in groups]
                self._traffic.buckets.update({bucket.number: bucket for bucket in unit.buckets})
        tree.number, tree.is_bound = tree.number or next(self._tree_numbers), True

    def _end(self) -> None:
        call = self._root_call
        self._agreement.doing = f"ending a {'backward' if call.is_backward else 'forward'}"
        if call.last_entered is not None:
            call.last_entered.next_in_forward = None
        self._traffic.end()
        self._call = None
        for tree in call.trees:
            for unit in tree.units:
                if call.is_backward:
                    unit.held_from, unit.recomputes_due = unit.held_from if call.records_graph else None, 0
                if unit.pinned:
                    continue
                if unit.held and not call.is_backward and unit.exposure is not Exposure.SHARDS:
                    unit.expose(Exposure.GATHERED_ATTRIBUTES)
                elif unit.held or (call.is_backward and not unit.options.reshard_after_backward):
                    unit.expose(Exposure.SHARDS)
                elif call.is_backward or unit.exposure is not Exposure.SHARDS:
                    unit.free()

    def _fetch(self, units: Sequence[Unit], upcoming: Sequence[Unit]) -> None:
        in_backward = bool(self._root_call.backwards)
        needs = [needed for unit in upcoming for needed in unit.needs if needed.tree in self._root_call.trees]
        self._traffic.fetch(units, needs, self._take_finished() if in_backward else (), in_backward)
        self._traffic.expose(units)

    def _follow(self, unit: Unit, link: str) -> list[Unit]:
        """The units that came next last time."""
        chain: list[Unit] = []
        while len(chain) < self._traffic.lookahead and (unit := getattr(unit, link)) is not None:
            chain.append(unit)
        return chain


@dataclass(slots=True)
class _OnError:
    """A reusable context manager; one made by `contextlib` is too slow for each unit's path."""

    action: Callable[[], None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None:
            self.action()


@dataclass(slots=True)
class _BackwardEntry:
    schedule: Schedule
    use: Use
    node_number: int

    def __call__(self, gradients: Any) -> None:
        self.schedule.enter_backward(self.use, self.node_number)
