"""Refusing to step parameters that sharding has replaced, since the model would silently learn nothing."""

import functools
from typing import Any
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise import _torch
from shardwise.errors import ShardwiseError

_replaced: WeakValueDictionary[tuple[int, str], Tensor] = WeakValueDictionary()  # by id and name; empty as a rule


def note_replaced(old: Tensor, name: str) -> None:
    _check_each_step()
    _replaced[id(old), name] = old


@functools.cache
def _check_each_step() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, *_: _check(optimizer) if _replaced else None)


@_torch.never_compile
def _check(optimizer: Optimizer, *_: Any) -> None:
    names = dict(list(_replaced))
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            # One with a gradient is still in use in some other model. A subclass may stand in for its successor.
            is_idle = id(parameter) in names and parameter.grad is None and not hasattr(parameter, "successor")
            if is_idle and parameter.requires_grad:
                raise ShardwiseError(
                    f"Rank {dist.get_rank()}: the optimizer holds an old {names[id(parameter)]}, which the model no "
                    "longer uses, so it would never learn. Make the optimizer after sharding and loading the model."
                )
