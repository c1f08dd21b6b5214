"""Makes `nn.init` and `reset_parameters` give a sharded parameter the values that one device would get.

Left alone, DTensor fills every CPU rank's shard with the same numbers, and `weight[row].zero_()` changes a copy.
The handlers here act only on tensors laid out like one of our live parameters, which takes in the scratch tensors
of `trunc_normal_`; anything else gets DTensor's own rules.
"""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from shardwise import _torch
from shardwise.mesh import job_table

aten = torch.ops.aten
RANDOM_FILLS = (aten.normal_.default, aten.uniform_.default, aten.bernoulli_.float, aten.exponential_.default)

Handler = Callable[[Any, tuple, dict], Any]


def draw_as_one_device(parameter: Any) -> None:
    """Cover tensors laid out like `parameter.spec`, for as long as `parameter` lives."""
    job_table().setdefault("layouts", {}).setdefault(_layout_key(parameter.spec), WeakSet()).add(parameter)
    handlers = _torch.dtensor_handlers()
    for operator in RANDOM_FILLS:
        handlers.setdefault(operator, _fill)
    handlers.setdefault(aten.select.int, _select)


def _layout_key(spec: _torch.Spec) -> tuple:
    return spec.mesh, spec.placements, spec.shape


def _is_ours(tensor: Any) -> bool:
    return (
        isinstance(tensor, DTensor)
        and type(_torch.local_of(tensor)) is Tensor  # not a tracer's stand-in
        and torch.distributed.is_initialized()
        and bool(job_table().get("layouts", {}).get(_layout_key(_torch.spec_of(tensor))))
    )


def _fill(operator: Any, args: tuple, kwargs: dict) -> Any:
    """Draw the whole tensor, as one device would, and keep this rank's part."""
    tensor = args[0]
    if not _is_ours(tensor):
        return _by_default_rules(operator, args, kwargs)
    local = _torch.local_of(tensor)
    if not local.is_meta:
        whole = operator(local.new_empty(tensor.shape), *args[1:], **kwargs)
        part = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
        local.copy_(_torch.local_of(part))
    return tensor


def _select(operator: Any, args: tuple, kwargs: dict) -> Any:
    """Outside autograd, a row is a true view on the rank that owns it and minus infinity on the others.

    Placed as a pending maximum, it reads as the right values, and `zero_`, `fill_` and `copy_` reach the parameter.
    """
    tensor, dim, index = args
    if torch.is_grad_enabled() and tensor.requires_grad or not _is_ours(tensor) or not tensor.is_floating_point():
        return _by_default_rules(operator, args, kwargs)
    mesh, local, (*replicas, cut) = tensor.device_mesh, _torch.local_of(tensor), tensor.placements
    simple = cut == Shard(dim % max(tensor.ndim, 1)) and all(placement == Replicate() for placement in replicas)
    if not simple or not -tensor.size(dim) <= index < tensor.size(dim):
        return _by_default_rules(operator, args, kwargs)
    owner, place = divmod(index % tensor.size(dim), -(-tensor.size(dim) // mesh.size(mesh.ndim - 1)))
    shape = [size for axis, size in enumerate(tensor.shape) if axis != cut.dim]
    mine = owner == mesh.get_local_rank(mesh.ndim - 1)
    row = local.select(dim, place) if mine else local.new_full(shape, -math.inf)
    return _torch.wrap(row, _torch.make_spec(mesh, [*replicas, Partial("max")], shape, tensor.dtype))


def _by_default_rules(operator: Any, args: tuple, kwargs: dict) -> Any:
    handlers = _torch.dtensor_handlers()
    handler = handlers.pop(operator, None)
    try:
        return operator(*args, **kwargs)
    finally:
        if handler:
            handlers[operator] = handler
