"""Turning the tensors of a state dict between their sharded and whole forms."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.containers import map_tensors
from shardwise.mesh import default_mesh, device_of, have_same_ranks
from shardwise.parts import join_over, joined_parts, own_part, spec_like
from shardwise.transport import is_small, join_small


@dataclass
class StateDictOptions:
    """PyTorch's class of this name is accepted too."""

    full_state_dict: bool = False
    """Get whole tensors instead of DTensors. Setting takes either, whatever this says."""
    cpu_offload: bool = False
    """Get tensors on the CPU. With `full_state_dict`, only rank 0 gets them, and the others an empty dict."""
    ignore_frozen_params: bool = False
    """Leave out the parameters that need no gradient."""
    keep_submodule_prefixes: bool = True
    """If false, names are relative to the `submodules` that were asked for."""
    strict: bool = True
    """Refuse to set a state dict whose names differ from the model's."""
    broadcast_from_rank0: bool = False
    """Set rank 0's whole tensors on all ranks, one at a time. The other ranks' dicts are ignored."""
    flatten_optimizer_state_dict: bool = False
    """Get the optimizer's state with keys such as "state.head.weight.step" and "param_groups.head.weight.lr"."""


def read_options(options: Any) -> StateDictOptions:
    if options is None:
        return StateDictOptions()
    if getattr(options, "dsd_fqn_modifiers", "_fqn_modifiers") != "_fqn_modifiers":
        raise ValueError("dsd_fqn_modifiers is not supported. Rename the keys in a state-dict hook.")
    return StateDictOptions(*(getattr(options, field.name) for field in fields(StateDictOptions)))


def whole_of(tensor: Tensor) -> Tensor:
    """All ranks of a DTensor's mesh must call this. An offloaded tensor comes back on the CPU."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    local = _torch.local_of(tensor)
    if local.is_meta:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    with torch.no_grad():
        device = device_of(tensor.device_mesh)
        join = partial(join_small, "a state dict") if is_small(device, tensor.nbytes) else join_over
        whole = joined_parts(local.to(device), _torch.spec_of(tensor), join)
    return whole.to(local.device, copy=_torch.storage_id(whole) == _torch.storage_id(local))


def exported(state: Any, *, whole: bool, on_cpu: bool, keeps: bool = True) -> Any:
    """`state` with its tensors in the form asked for, or an empty dict unless `keeps`.

    Tensors are gathered one at a time, and tied ones stay one tensor. With either option they are copies.
    """
    done: dict[int, Tensor] = {}

    def export(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            value = whole_of(tensor) if whole else _detached(tensor)
            if keeps and (whole or on_cpu) and not value.is_meta:
                is_live = _torch.storage_id(_torch.local_of(value)) == _torch.storage_id(_torch.local_of(tensor))
                value = value.to("cpu" if on_cpu else value.device, copy=is_live)
            done[id(tensor)] = value if keeps else tensor
        return done[id(tensor)]

    result = map_tensors(export, state)
    return result if keeps else {}


def placed_like(value: Any, target: Any) -> Any:
    """A saved tensor of the target's shape, spread as the target is. Anything else is left as it is."""
    if not isinstance(value, Tensor) or not isinstance(target, Tensor) or value.shape != target.shape:
        return value
    if isinstance(value, DTensor):
        if isinstance(target, DTensor) and _is_spread_alike(value, target):
            return _torch.wrap(_torch.local_of(value), spec_like(target, value.dtype))
        value = whole_of(value)
    if not isinstance(target, DTensor):
        return value
    return _torch.wrap(own_part(value.detach(), _torch.spec_of(target)), spec_like(target, value.dtype))


def is_alias(value: Any, other: Any) -> bool:
    """Whether both show the same values in the same memory."""
    if type(value) is not type(other) or value.dtype != other.dtype:
        return False
    if isinstance(value, DTensor) and _torch.spec_of(value) is not _torch.spec_of(other):
        return False
    mine, theirs = _torch.local_of(value), _torch.local_of(other)
    return mine.device == theirs.device and not mine.is_meta and mine.is_set_to(theirs)


def from_first_rank(state: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Rank 0's `state` with stand-ins for its tensors, and a function that fetches the tensor for one.

    All ranks must fetch the same stand-ins in the same order. Anything else passes through the function.
    """
    device, is_first, held = device_of(default_mesh()), dist.get_rank() == 0, []

    def stand_in(tensor: Tensor) -> Any:
        held.append(tensor)
        return Remote(len(held) - 1, tensor.shape, tensor.dtype, isinstance(tensor, DTensor) or tensor.is_meta)

    def fetch(value: Any) -> Any:
        if not isinstance(value, Remote):
            return value
        if value.is_incomplete:
            raise ValueError("broadcast_from_rank0 needs whole tensors on rank 0, not DTensors or meta tensors.")
        tensor = held[value.number].detach().to(device).contiguous() if is_first else None
        tensor = torch.empty(value.shape, dtype=value.dtype, device=device) if tensor is None else tensor
        if tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), 0)
        return tensor

    box = [map_tensors(stand_in, state) if is_first else None]
    dist.broadcast_object_list(box, 0, device=device)
    return box[0], fetch


@dataclass(frozen=True)
class Remote:
    number: int
    shape: torch.Size
    dtype: torch.dtype
    is_incomplete: bool


def fetch_all(value: Any, fetch: Callable[[Any], Any]) -> Any:
    """`value` with the stand-ins in its lists, tuples and dicts fetched."""
    if isinstance(value, dict):
        return {key: fetch_all(item, fetch) for key, item in value.items()}
    return type(value)(fetch_all(item, fetch) for item in value) if type(value) in (list, tuple) else fetch(value)


def _detached(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        return _torch.wrap(_torch.local_of(tensor).detach(), _torch.spec_of(tensor))
    return tensor.detach()


def _is_spread_alike(first: DTensor, second: DTensor) -> bool:
    return first.placements == second.placements and have_same_ranks(first.device_mesh, second.device_mesh)
