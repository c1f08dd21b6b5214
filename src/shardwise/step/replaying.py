"""Choosing, for each call, between a replay, a capture, a closer look and an ordinary run."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from shardwise import _compiler, _torch
from shardwise.step.arguments import Arguments
from shardwise.step.graphs import CapturedStep, CudaGraph, gradient_of, told_of_capture
from shardwise.step.inspection import Inspector, Variant, obstacle_in_engine
from shardwise.step.loss import CompiledLoss
from shardwise.step.peers import Peers
from shardwise.step.subjects import Subjects

MOST_VARIANTS = 8
MOST_KEYS = 256
LOOKS_PER_KEY = 6  # in a row that lead to no capture
ALLOWANCE, REPLAYS_PER_REFUND = 32, 50  # looks and captures, each of which takes as long as many steps
WARMING_UP = "the step is still warming up"

Run = Callable[[Arguments], Any]


def obstacle_to_graphs(subjects: Subjects, wanted: bool) -> str | None:
    """What rules them out for good."""
    if not wanted:
        return "graph=False was passed"
    if obstacle := CudaGraph.obstacle_on(device := subjects.device):
        return obstacle
    if any(_torch.is_distributed_by_pytorch(module) for model in subjects.models for module in model.modules()):
        return "the state of PyTorch's own DDP and FSDP cannot be watched"
    groups = [group for unit in subjects.units for group in unit.mesh.groups]
    groups += [group.mesh.get_group() for group in subjects.groups]
    backends = {_torch.backend_name(group, device) for group in groups if group.size() > 1} - {"nccl", "fake"}
    if device.type == "cuda" and backends:
        return f"collectives over {backends.pop()} cannot be captured"
    return "the model is offloaded" if any(unit.residence.offloads for unit in subjects.units) else None


class Replayer:
    def __init__(self, subjects: Subjects, inspector: Inspector, compiles: bool) -> None:
        self._subjects, self._inspector, self._peers = subjects, inspector, Peers(subjects)
        self._device, self._parameters, self._compiles = subjects.device, subjects.parameters, compiles
        self._variants: list[Variant] = []  # the one last used comes first
        self._looks: Counter[Hashable] = Counter()
        self._obstacles: dict[Hashable, str] = {}
        self._last_key: Any = ((),)
        self._captures, self._allowance = 0, float(ALLOWANCE)
        self.obstacle: str | None = WARMING_UP  # why the last call was not a replay
        self.looked = False  # the last call ran under watch, and so uncompiled

    def call(self, arguments: Arguments, run: Run, run_eagerly: Run) -> Any:
        has_gradient = bytes([gradient is not None for gradient in map(gradient_of, self._parameters)])
        key = (arguments.key, has_gradient, _compiler.ambient_settings())
        obstacle = obstacle_in_engine(self._subjects) or _obstacle_in_call(arguments, self._device)
        variant, self.looked = None if obstacle else self._find(key), False
        is_ready = variant is not None and variant.is_warm and self._allowance >= 1
        if variant and is_ready and not variant.captured and not CudaGraph.has_room(self._device):
            is_ready, obstacle = False, "a graph's own memory would leave too little for work outside it"
        number, all_are_ready = self._peers.vote(variant.capture_number if variant else 0, is_ready)
        last_key, self._last_key = self._last_key, key

        if variant and not number and all_are_ready:
            obstacle = self._capture(variant, arguments, run)
            number = variant.capture_number
        if variant and variant.captured and number:
            self.obstacle, self._allowance = None, min(self._allowance + 1 / REPLAYS_PER_REFUND, ALLOWANCE)
            self._peers.before_replay()
            return variant.captured.replay(arguments.inputs)
        if variant:
            self.obstacle = obstacle or ("another rank cannot replay this call" if is_ready else WARMING_UP)
            if not variant.is_warm:  # compile the path that the capture will take
                variant.is_warm = True
                return self._run_as_captured(variant, run, arguments)
        elif obstacle:
            self.obstacle = obstacle
        elif self._is_worth_a_look(key, last_key):
            return self._look(key, arguments, run_eagerly)
        return run(arguments)

    def _find(self, key: Hashable) -> Variant | None:
        for variant in [variant for variant in self._variants if variant.key == key]:
            change = variant.guards.change()
            is_kept = variant.captured is not None and variant.captured.is_gradient_kept()
            if change is None and not is_kept:
                self._variants.insert(0, self._variants.pop(self._variants.index(variant)))
                return variant
            if is_kept or (change and change.replaces_tensor):
                self._variants.remove(variant)
            has_given_up = self._looks[key] >= LOOKS_PER_KEY or self._allowance < 1
            if has_given_up and self._obstacles.get(key, WARMING_UP) == WARMING_UP:
                what = f"keeps changing {self._inspector.describe(change.path)}" if change else "keeps a gradient"
                self._obstacles[key] = f"between calls, something {what}"
        return None

    def _is_worth_a_look(self, key: Any, last_key: Any) -> bool:
        if len(self._looks) > MOST_KEYS:
            self._looks.clear()
            self._obstacles.clear()
        is_new = key not in self._looks
        self._looks[key] += 0
        self.obstacle = self._obstacles.get(key, WARMING_UP)
        # A look would be wasted on a shape or number that never returns.
        if changed := [new[0] for new, old in zip(key[0], last_key[0], strict=False) if is_new and new != old]:
            path = (self._inspector.name_of(changed[0]),)
            self.obstacle = f"no earlier call had this shape or value of {self._inspector.describe(path)}"
            return False
        if self._allowance < 1 and self.obstacle == WARMING_UP:
            self.obstacle = "its arguments or state have changed too often"
        return self._looks[key] < LOOKS_PER_KEY and self._allowance >= 1

    def _look(self, key: Hashable, arguments: Arguments, run_eagerly: Run) -> Any:
        self._looks[key] += 1
        self._allowance, self.looked = self._allowance - 1, True
        output, verdict = self._inspector.inspect(run_eagerly, arguments, key)
        if isinstance(verdict, Variant) and [*map(id, verdict.parameters)] != [*map(id, self._parameters)]:
            self._parameters, self._variants = verdict.parameters, []  # the keys told of other parameters' gradients
        elif isinstance(verdict, Variant):
            verdict.is_warm = not self._compiles
            self._variants = [verdict, *self._variants[: MOST_VARIANTS - 1]]
        elif verdict and verdict == self._obstacles.get(key):  # so it was not a matter of one call
            self._looks[key] = LOOKS_PER_KEY
        self.obstacle = self._obstacles[key] = verdict if isinstance(verdict, str) else WARMING_UP
        return output

    def _run_as_captured(self, variant: Variant, run: Run, arguments: Arguments) -> Any:
        with told_of_capture(variant.admits_capture), CompiledLoss() if self._compiles else nullcontext():
            return run(arguments)

    def _capture(self, variant: Variant, arguments: Arguments, run: Run) -> str | None:
        """All ranks capture in the same call, so the graphs' collectives match even where their code differs."""
        self._captures, self._allowance = self._captures + 1, self._allowance - 1
        variant.captured, variant.capture_number, problem = None, 0, None
        try:
            with torch.compiler.set_stance("eager_on_recompile"):
                captured = CapturedStep(
                    CudaGraph(self._device),
                    partial(self._run_as_captured, variant, run),
                    arguments,
                    variant.parameters,
                    variant.reads_gradients,
                )
        except Exception as error:  # the step has run well on these arguments, so the capture is the cause
            problem = f"capturing it failed: {self._inspector.describe_error(error)}"
        if self._peers.all_captured(problem is None):
            variant.captured, variant.capture_number, self._looks[variant.key] = captured, self._captures, 0
            return None
        self._variants.remove(variant)
        self._looks[variant.key] = LOOKS_PER_KEY
        self._obstacles[variant.key] = problem or "another rank could not capture it"
        return self._obstacles[variant.key]


def _obstacle_in_call(arguments: Arguments, device: torch.device) -> str | None:
    if torch.is_autocast_enabled(device.type):
        return "autocast is on around the step, and would keep its casts of the weights; move it inside"
    return "an input requires a gradient" if any(tensor.requires_grad for tensor in arguments.inputs) else None
