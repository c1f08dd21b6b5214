"""Tier 2: `torch.compile` on each block, only while the step runs."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise import _compiler
from shardwise.engine.blocks import choose_blocks
from shardwise.engine.module import has_forward
from shardwise.engine.unit import unit_of
from shardwise.step.loss import outside_the_mode
from shardwise.step.subjects import Subjects
from shardwise.step.tracing import Trace

SMALLEST_MODEL_NUMEL = 1_000_000


def obstacle_to_kernels(subjects: Subjects, trace: Trace, wanted: bool | None) -> str | None:
    if wanted is False:
        return "kernels=False was passed"
    if not subjects.models:
        return "no model is among the step's arguments or variables"
    if wanted is None and sum(parameter.numel() for parameter in subjects.parameters) < SMALLEST_MODEL_NUMEL:
        return f"a model of under {SMALLEST_MODEL_NUMEL:,} weights gains too little; kernels=True overrides that"
    if subjects.groups:
        return "each tensor-parallel layer would break the compiled graph"
    if place := trace.place_of_second_backward():
        return f"compiled code cannot run its backward twice, or be differentiated again, at {place}"
    return _compiler.missing_compiler(subjects.device)


class Kernels:
    def __init__(self, subjects: Subjects) -> None:
        blocks = (block for model in subjects.models for block in _blocks_of(model))
        # With PyTorch's own random kernels, dropout draws the masks that the eager step would.
        options: dict[str, Any] = {"fallback_random": True}
        self._calls = {
            block: partial(outside_the_mode, torch.compile(_compiler.plain_call(block), options=options))
            for block in blocks
        }

    @contextlib.contextmanager
    def enabled(self) -> Iterator[None]:
        """A block that fails to compile runs as it is. One that the user has compiled is left alone."""
        blocks = [block for block in self._calls if _compiler.COMPILED_CALL not in vars(block)]
        for block in blocks:
            vars(block)[_compiler.COMPILED_CALL] = self._calls[block]
        try:
            with _compiler.forgiving_compiler():
                yield
        finally:
            for block in blocks:
                del vars(block)[_compiler.COMPILED_CALL]


def _blocks_of(model: nn.Module) -> list[nn.Module]:
    """The innermost units, since the engine must stay outside compiled code; or else the repeated blocks."""
    units = [module for module in model.modules() if unit_of(module)]
    if len(units) > 1:
        return [unit for unit in units if sum(unit_of(inner) is not None for inner in unit.modules()) == 1]
    top = units[0] if units else model
    return choose_blocks(top) or [top] * has_forward(top)
