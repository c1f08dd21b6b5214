"""Running a step once under watch, to learn whether a replay would do all that it does."""

import inspect
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from shardwise import _compiler, _torch
from shardwise.containers import find_tensors, map_tensors
from shardwise.engine.joining import job_turn
from shardwise.engine.parameter import Exposure
from shardwise.step.arguments import Arguments
from shardwise.step.graphs import CapturedStep, told_of_capture
from shardwise.step.guards import Guards, Path
from shardwise.step.operators import OperatorWatch
from shardwise.step.optimizers import FastOptimizers
from shardwise.step.reach import Reach
from shardwise.step.subjects import Subjects
from shardwise.step.tracing import Trace, place_of_frame


@dataclass(eq=False)
class Variant:
    """Arguments and state for which the step is known to do nothing but work on the device."""

    key: Hashable
    guards: Guards
    parameters: list[Tensor]
    reads_gradients: list[bool]
    keeps_alive: Any = field(repr=False)  # what the key names by identity, and memory that a graph would point to
    admits_capture: bool  # see `told_of_capture`
    is_warm: bool = False
    captured: CapturedStep | None = None
    capture_number: int = 0


class Inspector:
    def __init__(self, step: Callable, subjects: Subjects, optimizers: FastOptimizers) -> None:
        self._step, self._subjects, self._optimizers = step, subjects, optimizers
        self._argument_names = list(inspect.signature(step).parameters)
        self.seen = Trace()  # all lines that any call has run
        self._admits_capture = False

    def glance(self, run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
        """Only note which lines run."""
        with _compiler.eager_and_on_this_thread(), (trace := Trace()).recording():
            output = run(arguments)
        self.seen.absorb(trace)
        return output

    def inspect(
        self, run: Callable[[Arguments], Any], arguments: Arguments, key: Hashable
    ) -> tuple[Any, Variant | str | None]:
        """The step's output, and a variant, or the obstacle to one, or None if another look is needed.

        A call that leaves unchanged all that it can read will do the same again while that stays so.
        """
        subjects, trace, parameters = self._subjects, Trace(), self._subjects.parameters
        before, watch = self._reach(self.seen, arguments).guards, OperatorWatch(trace, subjects.device)
        storages = [0 if p.grad is None else _torch.storage_id(_torch.local_of(p.grad)) for p in parameters]
        versions, draws = _versions(arguments), [group.streams.own_draws for group in subjects.groups]
        with (
            _compiler.eager_and_on_this_thread(),
            told_of_capture(self._admits_capture) as askers,
            watch,
            trace.recording(),
        ):
            output = run(arguments)
        grew, change = self.seen.absorb(trace), before.change()
        reach = self._reach(trace, arguments)
        if trace.obstacle and askers and not self._admits_capture:
            self._admits_capture = True
            return output, None

        def obstacles() -> Iterator[str | None]:
            yield trace.obstacle
            if reach.unwatchable:
                yield f"it uses a {reach.unwatchable[0]} that cannot be watched, {self.describe(reach.unwatchable[1])}"
            if change:
                yield f"it changes {self.describe(change.path)}"
            yield self._changed_argument(arguments, versions)
            if draws != [group.streams.own_draws for group in subjects.groups]:
                yield "it draws random numbers for a tensor-parallel activation"
            yield _obstacle_in_output(output, not watch.ran_backward or bool(self.seen.place_of_second_backward()))
            yield obstacle_in_engine(subjects)
            if any(watch.used(p.sharded) for unit in reach.units.difference(subjects.units) for p in unit.parameters):
                yield "it uses a sharded model that is not among its arguments"
            if any(map(watch.used, set(reach.trained).difference(parameters))):
                yield "it uses a trainable tensor that belongs to no model or optimizer among its arguments"

        if obstacle := next(filter(None, obstacles()), None):
            return output, obstacle
        if grew:
            return output, None
        reads = [storage in watch.older_storages for storage in storages]
        own = {*storages, *(_torch.storage_id(tensor) for tensor in arguments.inputs)}
        older = [ref() for storage, ref in watch.older_storages.items() if storage not in own]
        return output, Variant(key, reach.guards, parameters, reads, (arguments.objects, older), self._admits_capture)

    def describe(self, path: Path) -> str:
        shown = ".".join(name for name in path if name not in _compiler.MODULE_TABLES)
        return f"`{shown}`" + (f" at {place}" if (place := self.seen.place_of_name(*path)) else "")

    def describe_error(self, error: Exception) -> str:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        place = place_of_frame(frames[-1])
        return str(error).strip().partition("\n")[0] + (f" at {place}" if place else "")

    def name_of(self, argument: int | str) -> str:
        is_listed = isinstance(argument, int) and argument < len(self._argument_names)
        return self._argument_names[int(argument)] if is_listed else str(argument)

    def _reach(self, trace: Trace, arguments: Arguments) -> Reach:
        roots: dict[str, Any] = {self.name_of(name): tuple(objects) for name, objects in arguments.objects.items()}
        roots["self"] = (roots.get("self"), self._step)
        roots["model"] = (roots.get("model"), *self._subjects.models)
        roots["optimizer"] = (roots.get("optimizer"), *self._subjects.optimizers)
        return Reach(trace, roots, self._optimizers.scheduled_groups)

    def _changed_argument(self, before: Arguments, versions: list[tuple[int, int]]) -> str | None:
        after = Arguments(before.args, before.kwargs)
        changed = {identity for identity, _ in set(versions) ^ set(_versions(after))}
        values = (*before.args, *before.kwargs.values())
        for (name, old), (_, new), value in zip(before.key, after.key, values, strict=True):
            if old != new or (changed and changed.intersection(map(id, find_tensors(value)))):
                return f"it changes its argument {self.describe((self.name_of(name),))}"
        return None


def obstacle_in_engine(subjects: Subjects) -> str | None:
    if subjects.units and job_turn().is_uneven:
        return "a rank has run out of batches"
    for unit in subjects.units:
        if unit.exposure is not Exposure.SHARDS or unit.set_aside or any(bucket.fresh for bucket in unit.buckets):
            return f"{unit.name} stays gathered between calls"
        if any(bucket.gradients.used for bucket in unit.buckets):
            return f"{unit.name} holds unsynchronized gradients between calls"
    return None


def _versions(arguments: Arguments) -> list[tuple[int, int]]:
    return [(id(tensor), 0 if tensor.is_inference() else _torch.version_of(tensor)) for tensor in arguments.inputs]


def _obstacle_in_output(output: Any, keeps_graph: bool) -> str | None:
    copied: list[Tensor] = []
    map_tensors(lambda tensor: copied.append(tensor) or tensor, output)  # type: ignore[func-returns-value]
    if {*map(id, find_tensors(output))} - {*map(id, copied)}:
        return "it returns tensors inside an object that cannot be copied"
    if keeps_graph and any(tensor.requires_grad for tensor in copied):
        return "it returns a tensor whose backward may be still to come"
    return None
