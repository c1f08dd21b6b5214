"""Root calls: an outermost forward, a registered method or one backward. All ranks open and close each together."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from shardwise import _torch
from shardwise.engine import borrowing
from shardwise.engine.agreement import Op
from shardwise.engine.broadcast import broadcast
from shardwise.engine.bucket import Bucket, OnGradients, group_parameters
from shardwise.engine.claiming import buffers_of
from shardwise.engine.heap import keep_freed_memory
from shardwise.engine.parameter import Exposure
from shardwise.engine.traffic import Traffic
from shardwise.engine.tree import Tree, tree_of
from shardwise.engine.unit import Unit, Use
from shardwise.errors import ShardwiseError
from shardwise.garbage import collections_paused
from shardwise.mesh import is_capturing
from shardwise.offload import Residence
from shardwise.settings import Settings
from shardwise.transport import Route

_NEEDS_BINDING, _MAY_DIVERGE, _HOST_IS_SLOWER, _CAPTURES, _FROZE = 1, 2, 4, 8, 16  # in the vote that opens a call


@dataclass(eq=False)
class AutogradRun:
    """Reentrant checkpoints nest these."""

    id: int
    callback: weakref.ref
    open_uses: dict[Use, int | None] = field(default_factory=dict)  # with create_graph, the first node each makes


@dataclass(eq=False)
class RootCall:
    is_backward: bool
    leaves_graph: bool  # that a later backward may run
    trees: dict[Tree, None] = field(default_factory=dict)
    offloads: dict[Residence, None] = field(default_factory=dict)  # of those trees, which may share one
    runs: list[AutogradRun] = field(default_factory=list)
    maybe_finished: dict[Bucket, None] = field(default_factory=dict)
    offered: set[Bucket] = field(default_factory=set)
    kept: dict[Unit, None] = field(default_factory=dict)  # gathered still, after their forward
    last_entered: Unit | None = None
    last_left: Unit | None = None

    def add(self, tree: Tree) -> None:
        self.trees[tree] = None
        self.offloads.update(dict.fromkeys(tree.offloads))


class RootCalls:
    def __init__(self, traffic: Traffic, on_gradients: OnGradients) -> None:
        self.current: RootCall | None = None
        self.abort_on_error = _OnError(self.abort)
        self._traffic, self._agreement, self._on_gradients = traffic, traffic.agreement, on_gradients
        self._aborting = threading.RLock()
        self._tree_numbers, self._bucket_numbers = itertools.count(1), itertools.count(1)

    def begin_forward(self, unit: Unit) -> RootCall:
        self.current = call = RootCall(is_backward=False, leaves_graph=torch.is_grad_enabled())
        tree = tree_of(unit)
        self._agreement.doing = f"starting the forward of {unit.name}"
        self._agreement.prepare()
        binds = tree.needs_binding()
        tree.unlink_frozen_or_thawed()
        flags = self._vote(Op.FORWARD, tree.number, binds * _NEEDS_BINDING | (not tree.is_compared) * _FROZE, tree)
        if flags & (_FROZE | _NEEDS_BINDING) == _FROZE:
            tree.check_alike(self._agreement.channel)
        self._get_ready(call, tree, bool(flags & _NEEDS_BINDING))
        for member in tree.units:
            if member.options.broadcasts_buffers:
                broadcast(buffers_of(member), member.mesh)
        return call

    def begin_backward(self, unit: Unit) -> RootCall:
        self.current = RootCall(is_backward=True, leaves_graph=torch.is_grad_enabled() or _torch.backward_keeps_graph())
        self._agreement.doing = f"starting the backward of {unit.name}"
        self._agreement.prepare()
        self._vote(Op.BACKWARD, 0, 0, tree_of(unit))
        return self.current

    def include(self, call: RootCall, tree: Tree) -> None:
        """Get another model ready, which the call has reached."""
        if binds := tree.needs_binding():
            self._agreement.vote(Op.SET_UP, tree.number, 0)
        tree.unlink_frozen_or_thawed()
        self._get_ready(call, tree, binds)

    def fetch(
        self, call: RootCall, units: Sequence[Unit], upcoming: Sequence[Unit] = (), finished: Sequence[Bucket] = ()
    ) -> None:
        """Put the gathered weights of `units` on their modules, prefetch `upcoming`, and offer `finished`."""
        needs = [needed for unit in upcoming for needed in unit.needs if needed.tree in call.trees]
        call.offered.update(finished)
        for residence in call.offloads:
            residence.reach_unit(call.is_backward or bool(call.runs))
        self._traffic.fetch(units, needs, finished, in_backward=bool(call.runs))
        self._traffic.expose(units)

    def end(self, call: RootCall) -> None:
        self._agreement.doing = f"ending a {'backward' if call.is_backward else 'forward'}"
        self._traffic.end()
        self.current = None
        for tree in call.trees:
            if call.is_backward:
                borrowing.stop_watching(tree.shards)
            for unit in tree.units:
                if not unit.pinned:
                    _come_to_rest(unit, call)
        for residence in call.offloads:
            residence.end_call(call.is_backward)

    def abort(self) -> None:
        """Give up the current call, on all ranks, and go back to rest."""
        call, self.current = self.current, None
        if call is None:
            return
        with contextlib.suppress(RuntimeError):  # the first error is the one to report
            self._traffic.fail()
        for tree in call.trees:
            borrowing.stop_watching(tree.shards)
        for unit in (unit for tree in call.trees for unit in tree.units):
            unit.users = unit.recomputes_due = 0
            unit.expose(Exposure.SHARDS)
            if call.is_backward:
                for bucket in unit.buckets:
                    bucket.gradients.clear()
            if not self._agreement.lost and (call.is_backward or not unit.held):
                with contextlib.suppress(RuntimeError):
                    unit.free()
        for residence in () if self._agreement.lost else call.offloads:
            residence.flush()

    def on_run_dropped(self, callback: weakref.ref) -> None:
        """The only sign that a backward raised is that autograd drops its final callback without calling it."""
        with self._aborting:
            if self.current and any(run.callback is callback for run in self.current.runs):
                self.abort()

    def forget_failed_backward(self, in_backward: bool) -> None:
        """A GPU's autograd thread may drop a failed backward a moment after the caller has seen the error."""
        with self._aborting:
            if self.current and self.current.runs and not in_backward:
                self.abort()

    def _vote(self, op: Op, subject: int, flags: int, tree: Tree) -> int:
        """This is also the fence after which no rank writes to its shards."""
        may_diverge = not tree.root.options.static_graph or self._traffic.turn.is_uneven
        flags |= _MAY_DIVERGE * may_diverge | _HOST_IS_SLOWER * self._traffic.host_is_slower
        flags = self._agreement.vote(op, subject, flags | _CAPTURES * is_capturing(tree.root.device))
        eager_route = Route.FEW_CALLS if flags & _HOST_IS_SLOWER else Route.FEW_COPIES
        self._traffic.route = Route.FEW_NODES if flags & _CAPTURES else eager_route
        self._agreement.static = not flags & _MAY_DIVERGE or len(self._agreement.channel.ranks) == 1
        return flags

    def _get_ready(self, call: RootCall, tree: Tree, binds: bool) -> None:
        call.add(tree)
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
        for unit in pinned:
            unit.pinned = True  # binding frees
        if pinned:
            self.fetch(call, pinned)
        borrowing.watch(tree.shards)

    @collections_paused()
    def _bind(self, tree: Tree) -> None:
        tree.check_alike(self._agreement.channel)
        settings = Settings.from_environment()
        if tree.root.device.type == "cpu":
            keep_freed_memory()
        with torch.inference_mode(False), torch.no_grad():
            for unit in tree.units:
                unit.free()
                if any(bucket.gradients.used for bucket in unit.buckets):
                    raise ShardwiseError(
                        f"The parameters of {unit.name} were replaced while it held unsynchronized gradients. "
                        "Finish the accumulation first, or drop it with reset_iter_state()."
                    )
                if not tree.number:
                    _make_replicas_equal(unit)
                groups = group_parameters(unit)
                unit.buckets = [Bucket(next(self._bucket_numbers), g, settings, self._on_gradients) for g in groups]
        self._traffic.add([bucket for unit in tree.units for bucket in unit.buckets])
        tree.shards, tree.history = [p.sharded for unit in tree.units for p in unit.parameters], None
        borrowing.register(parameter for unit in tree.units for parameter in unit.parameters)
        tree.number, tree.is_bound = tree.number or next(self._tree_numbers), True


def _make_replicas_equal(unit: Unit) -> None:
    """Ranks that were seeded apart would train different models with one gradient. `replicate` has its own option."""
    for mesh in dict.fromkeys(parameter.mesh for parameter in unit.parameters) if unit.mesh.shards else ():
        if mesh.replica_groups:
            broadcast([parameter.sharded for parameter in unit.parameters if parameter.mesh == mesh], mesh)


def _come_to_rest(unit: Unit, call: RootCall) -> None:
    if call.is_backward:
        unit.recomputes_due, unit.held_from = 0, unit.held_from if call.leaves_graph else None
        stays, exposure = unit.held or not unit.options.reshard_after_backward, Exposure.SHARDS
    elif unit.exposure is Exposure.SHARDS and unit not in call.kept:
        return  # freed already, or kept by an earlier call
    else:
        stays, exposure = unit.held, Exposure.GATHERED_ATTRIBUTES
    if stays:
        unit.expose(exposure)
    else:
        unit.free()


@dataclass(slots=True)
class _OnError:
    """A reusable context manager; one made by `contextlib` is too slow for each unit's path."""

    action: Callable[[], None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is not None:
            self.action()
