"""`compile`, and the step that it returns."""

import contextlib
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from shardwise.containers import map_tensors
from shardwise.step.adoption import DataParallel, adopt
from shardwise.step.arguments import Arguments
from shardwise.step.inspection import Inspector
from shardwise.step.kernels import Kernels, obstacle_to_kernels
from shardwise.step.optimizers import FastOptimizers
from shardwise.step.replaying import WARMING_UP, Replayer, obstacle_to_graphs
from shardwise.step.subjects import Finder, Subjects
from shardwise.step.tracing import run_step

MOST_SUBJECTS = 4
TIERS = {1: "eager, with a fused optimizer", 2: "compiled blocks", 3: "one CUDA graph"}


def compile(
    step: Callable[..., Any] | None = None,
    /,
    *,
    parallel_mode: DataParallel | None = None,
    kernels: bool | None = None,
    graph: bool = True,
) -> Any:
    """Decorate a whole training step: forward, backward and the optimizer's update.

    The step gives its eager results, by the quickest means that can be shown to. `explain()` says which that is.

    Args:
        step: The function, when this is used without parentheses.
        parallel_mode: Distributes the step's model and optimizer, in place, at the first call. Without it, a
            sharded, split or plain model is left as it is.
        kernels: Whether to `torch.compile` the model's blocks; by default, if it has a million weights.
        graph: False never captures a CUDA graph.
    """
    if not isinstance(parallel_mode, DataParallel | None):
        raise TypeError(f'parallel_mode must be such as DataParallel("fully_shard"), but is {parallel_mode!r}.')
    if step is None:
        return functools.partial(compile, parallel_mode=parallel_mode, kernels=kernels, graph=graph)
    if not callable(step):
        raise TypeError(f"compile takes the step's function, but got {step!r}. Pass parallel_mode by name.")
    return CompiledStep(step, parallel_mode, kernels, graph)


class CompiledStep:
    """What `compile` returns. Call it as you would the step."""

    def __init__(self, step: Callable[..., Any], mode: DataParallel | None, kernels: bool | None, graph: bool) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step, self._mode, self._kernels, self._graph = step, mode, kernels, graph
        self._finder = Finder(step)
        self._runners: dict[tuple, _Runner] = {}  # by models and optimizers; the one last used comes last

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        found = self._finder.find(args, kwargs)
        if (runner := self._runners.pop(found, None)) is None:
            if self._mode is not None:
                adopt(found, self._mode)
            runner = _Runner(self._step, Subjects(found), self._kernels, self._graph)
            if len(self._runners) == MOST_SUBJECTS:
                del self._runners[next(iter(self._runners))]
        self._runners[found] = runner
        if self._mode is not None and runner.device.type != "cpu":  # the model has moved there
            args, kwargs = map_tensors(lambda tensor: tensor.to(runner.device), (args, kwargs))
        return runner.call(Arguments(args, kwargs))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property
    def tier(self) -> int:
        """How the last call ran: 1 eagerly, 2 with compiled blocks, 3 as a CUDA graph; 0 before the first."""
        return next(reversed(self._runners.values())).tier if self._runners else 0

    def explain(self) -> str:
        """The tier of the last call, and what ruled out the others."""
        if not self._runners:
            return "The step has not run yet."
        runner = next(reversed(self._runners.values()))
        obstacles = {"Compiled blocks are": runner.kernel_obstacle, "A CUDA graph is": runner.graph_obstacle}
        reasons = [f"{what} not used, because {obstacle}." for what, obstacle in obstacles.items() if obstacle]
        return "\n".join([f"Tier {runner.tier}: {TIERS[runner.tier]}.", *reasons])


class _Runner:
    """Runs the step for one set of models and optimizers."""

    def __init__(self, step: Callable[..., Any], subjects: Subjects, kernels: bool | None, graph: bool) -> None:
        self._step, self._subjects, self._wants_kernels = step, subjects, kernels
        self.graph_obstacle: str | None = obstacle_to_graphs(subjects, graph) or WARMING_UP
        self.device, self._optimizers = (
            subjects.device,
            FastOptimizers(subjects.optimizers, self.graph_obstacle == WARMING_UP),
        )
        self._inspector = Inspector(step, subjects, self._optimizers)
        self._kernels: Kernels | None = None
        self._replayer: Replayer | None = None
        self.tier, self._has_run = 1, False
        self.kernel_obstacle: str | None = WARMING_UP

    def call(self, arguments: Arguments) -> Any:
        self._optimizers.before_call()
        if not self._has_run:
            return self._first_call(arguments)
        self.tier = 2 if self._kernels else 1
        if self._replayer is None:
            return self._run(arguments)
        output = self._replayer.call(arguments, self._run, self._run_eagerly)
        self.graph_obstacle = self._replayer.obstacle
        self.tier = 3 if self.graph_obstacle is None else 1 if self._replayer.looked else self.tier
        return output

    def _first_call(self, arguments: Arguments) -> Any:
        output, subjects = self._inspector.glance(self._run_eagerly, arguments), self._subjects
        self._has_run = True
        self.kernel_obstacle = obstacle_to_kernels(subjects, self._inspector.seen, self._wants_kernels)
        self._kernels = None if self.kernel_obstacle else Kernels(subjects)
        if self.graph_obstacle == WARMING_UP:
            self._replayer = Replayer(subjects, self._inspector, compiles=self._kernels is not None)
        return output

    def _run(self, arguments: Arguments) -> Any:
        with self._kernels.enabled() if self._kernels else contextlib.nullcontext():
            return self._run_eagerly(arguments)

    def _run_eagerly(self, arguments: Arguments) -> Any:
        with self._optimizers.enabled():
            return run_step(self._step, arguments.args, arguments.kwargs)
