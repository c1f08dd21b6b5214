"""Buffers under mixed precision. They keep their type, so what is computed from one may be wider than the weights."""

from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _torch
from shardwise.engine.unit import Unit

_NEED_ONE_TYPE = (nn.Linear, nn.LayerNorm, nn.GroupNorm, _torch.Convolution)


def narrow_promoted_inputs(unit: Unit) -> None:
    """If the unit has such a buffer, have the layers that would refuse a wider input cast it."""
    dtype = unit.precision.param_dtype
    tables = (_torch.buffer_table(m) for m in unit.managed_modules if not _torch.keeps_running_statistics(m))
    buffers = (buffer for table in tables for buffer in table.values() if buffer is not None)
    if dtype and any(buffer.is_floating_point() and buffer.dtype != dtype for buffer in buffers):
        for module in unit.managed_modules:
            if isinstance(module, _NEED_ONE_TYPE) and module.weight is not None:
                module.register_forward_pre_hook(_as_the_weight)


def _as_the_weight(module: Any, args: tuple) -> tuple | None:
    if not args or not isinstance(x := args[0], Tensor) or x.dtype == module.weight.dtype:
        return None
    is_promoted = x.is_floating_point() and x.itemsize > module.weight.itemsize
    return (
        (x.to(module.weight.dtype), *args[1:]) if is_promoted and not torch.is_autocast_enabled(x.device.type) else None
    )
