"""Looks for the mistakes that would make tensor parallelism wrong without an error.

Comparing values makes the host wait for the device, so a layer does it at its first call and seldom after.
"""

import functools
import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _torch
from shardwise.engine.link import linked_shard
from shardwise.errors import ShardwiseError
from shardwise.mesh import is_capturing
from shardwise.tensor_parallel.group import TensorGroup

SAMPLE_SIZE = 13  # a prime, so that it does not keep to the same features
SLACK = 0.05  # some kernels are not deterministic
UNSUMMED = (
    "An unsplit parameter of shape %s acts on the split input of %s, so each rank gets only a part of its "
    "gradient. Give its module the style SequenceParallel(use_local_output=True), which adds them up."
)

logger = logging.getLogger("shardwise")

_suspects = WeakIdKeyDictionary()  # parameters, until their first step, and the group and layer that found each


def check_input(group: TensorGroup, label: str, tensor: Tensor) -> None:
    if _differs(group, tensor, f"the input of {label}"):
        raise ShardwiseError(
            f"The ranks of a tensor-parallel group gave different inputs to {label}, so its results would be wrong. "
            "Give them the same batch, and the same values in the parameters that are not split, as one seed does."
        )


@_torch.never_compile
def check_gradient(group: TensorGroup, label: str, gradient: Tensor | None) -> None:
    """Of a whole output. Nothing else shows a difference that arises after the last split layer."""
    if gradient is not None and _differs(group, gradient, f"the gradient of {label}"):
        raise ShardwiseError(
            f"The ranks of a tensor-parallel group sent different gradients back to {label}, so it would learn "
            "wrongly. Give them the same labels and loss, and the same values in the parameters that are not split, "
            "as one seed does."
        )


def check_summed(group: TensorGroup, label: str, tensor: Tensor) -> None:
    """The user may add up such a gradient by hand, so only the optimizer's step can show that it is wrong."""
    for parameter in _unsplit_parameters_behind(tensor) if group.size > 1 else ():
        _check_each_step()
        _suspects[parameter] = group, label
        if not group.has_warned:
            group.has_warned = True
            logger.warning(UNSUMMED, tuple(parameter.shape), label)


def _unsplit_parameters_behind(tensor: Tensor) -> Iterator[Tensor]:
    """Follows a split activation back to where it was split."""
    waiting, seen = [(tensor.grad_fn, tensor.output_nr)], set()
    while waiting:
        node, number = edge = waiting.pop()
        if node is None or edge in seen or _torch.function_of(node).__module__.startswith(__package__):
            continue
        seen.add(edge)
        parameter = getattr(node, "variable", None)
        if type(parameter) is nn.Parameter or (parameter := linked_shard(node, number)) is not None:
            yield parameter
        else:
            waiting += node.next_functions


@functools.cache
def _check_each_step() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, *_: _check_suspects(optimizer) if _suspects else None)


@_torch.never_compile
def _check_suspects(optimizer: Optimizer) -> None:
    for parameter in (p for each in optimizer.param_groups for p in each["params"] if p in _suspects):
        if parameter.grad is None or is_capturing(parameter.device):
            continue
        group, label = _suspects[parameter]
        differs = _differs(group, parameter.grad, f"a gradient before {label}")
        # If the values differ too, each rank has a parameter of its own.
        if differs and not _differs(group, parameter, f"a parameter before {label}"):
            raise ShardwiseError(UNSUMMED % (tuple(parameter.shape), label))
        if differs is not None:
            del _suspects[parameter]


def _differs(group: TensorGroup, tensor: Tensor, what: str) -> bool | None:
    """Whether the ranks' tensors clearly differ, or None if one is not finite. All get the same answer."""
    # Ranks that are threads share one generator, so they cannot draw the same batch or mask.
    if not group.streams.has_peers or tensor.is_meta or tensor.is_complex():
        return False
    group.exchange.share_number(0, what)  # so that a rank which is elsewhere gets a clear error
    with _torch.without_dispatch_modes(), torch.no_grad():  # selective checkpointing counts the operators
        mine = _summary(_torch.local_of(tensor).detach().to_dense().flatten())
    first, *others = summaries = group.exchange.channel.share(mine)
    if not tensor.is_floating_point():
        return any(other != first for other in others)
    if not all(math.isfinite(value) for summary in summaries for values in summary for value in values):
        return None
    return not all(all(map(_are_close, first, other)) for other in others)


def _summary(flat: Tensor) -> list[list[Any]]:
    """A few of the values, and sums that take in the rest, for tensors that are mostly padding or zeros."""
    rows = flat[: len(flat) - len(flat) % SAMPLE_SIZE].view(-1, SAMPLE_SIZE)
    sums = rows.sum(0, dtype=torch.float32 if flat.is_floating_point() else torch.int64)
    return [flat[:: len(flat) // SAMPLE_SIZE + 1].tolist(), sums.tolist()]


def _are_close(first: list[float], second: list[float]) -> bool:
    slack = SLACK * max(map(abs, first), default=0)
    return len(first) == len(second) and all(abs(a - b) <= slack for a, b in zip(first, second, strict=True))
