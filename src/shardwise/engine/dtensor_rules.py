"""Operators for which DTensor's own rules are missing, or give a parameter other values than one device would.

Left alone, DTensor fills every CPU rank's shard with the same random numbers, a write to a slice or an assignment to
`.data` is lost, and optimizers raise if they are fused or hold both split and unsplit parameters. All but the last
change only for tensors laid out like one of our live parameters, which takes in gradients and scratch tensors.
"""

import sys
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.channel import job_channel
from shardwise.engine.slices import VIEWS, WritingThrough
from shardwise.errors import ShardwiseError
from shardwise.mesh import device_of, job_table
from shardwise.offload import placed_beside
from shardwise.parts import is_partial, own_part, spec_like

aten = torch.ops.aten
RANDOM_FILLS = (
    *(aten.normal_.default, aten.uniform_.default, aten.bernoulli_.float, aten.exponential_.default),
    *(aten.log_normal_.default, aten.cauchy_.default, aten.geometric_.default),
)
RANDOM_LIKES = (aten.rand_like.default, aten.randn_like.default)
_FOREACH = "abs add addcdiv addcmul clamp_max clamp_min copy div lerp maximum mul neg pow reciprocal sign sqrt sub zero"
_LISTWISE_NAMES = [
    *(f"_foreach_{name}{suffix}" for name in _FOREACH.split() for suffix in ("", "_")),
    *(f"_fused_{name}_" for name in ("adagrad", "adam", "adamw", "sgd")),
]
LISTWISE = [  # what optimizers call: each is elementwise, on the tensors at one position of its lists
    getattr(packet, overload)
    for packet in (getattr(aten, name) for name in _LISTWISE_NAMES)
    for overload in packet.overloads()
    if not overload.endswith("out") and overload != "ScalarAndTensor"
]


def apply_rules_to(parameter: Any) -> None:
    """Cover tensors laid out like `parameter.spec`, for as long as `parameter` lives."""
    job_table().setdefault("layouts", {}).setdefault(_layout_key(parameter.spec), WeakSet()).add(parameter)
    handlers = _torch.dtensor_handlers()
    if handlers.get(aten.select.int) is not _view:
        ours = {**dict.fromkeys(RANDOM_FILLS, _fill), **dict.fromkeys(LISTWISE, _on_lists_of_parts)}
        ours.update({**dict.fromkeys(VIEWS, _view), **dict.fromkeys(RANDOM_LIKES, _draw_like)})
        ours.update({aten.fill_.Tensor: _fill_with, aten.any.default: _any})
        DTensor.data = property(Tensor.data.__get__, _set_data)  # type: ignore[assignment, attr-defined]
        handlers[aten._amp_foreach_non_finite_check_and_unscale_.default] = _unscale  # PyTorch's knows of one mesh
        handlers.update({operator: handler for operator, handler in ours.items() if operator not in handlers})


def offload_new_state() -> None:
    """Optimizers make all their state at once, with `zeros_like`, and the GPU may not have room for it."""
    _torch.dtensor_handlers().setdefault(aten.zeros_like.default, _zeros_like)


def raise_flag_on_all_ranks(flag: Tensor, tensors: Iterable[Tensor]) -> None:
    """Make a flag of 0.0 or 1.0 the largest that any rank has, over all the meshes of `tensors`."""
    each = [*map(_torch.mesh_of_dtensor, [tensor for tensor in tensors if isinstance(tensor, DTensor)])]
    meshes = dict(zip(map(id, each), each, strict=True)).values()  # hashing a mesh is slow
    if flag.is_cpu:
        for mesh in dict.fromkeys(meshes):
            flag.fill_(max(job_channel("flags", mesh).share_byte(int(flag), "checking the gradients")))
        return
    for group in dict.fromkeys(group for mesh in dict.fromkeys(meshes) for group in mesh.get_all_groups()):
        if group.size() > 1:
            dist.all_reduce(flag, dist.ReduceOp.MAX, group)


def _unscale(operator: Any, args: tuple, kwargs: dict) -> None:
    """`GradScaler`'s look for gradients that have overflowed."""
    gradients, flag, inverse_scale = args
    operator(list(map(_torch.local_of, gradients)), _torch.local_of(flag), _torch.local_of(inverse_scale))
    raise_flag_on_all_ranks(_torch.local_of(flag), gradients)


def _layout_key(spec: _torch.Spec) -> tuple:
    return spec.mesh, spec.placements, spec.shape


def _is_ours(tensor: Any) -> bool:
    return (
        isinstance(tensor, DTensor)
        and type(_torch.local_of(tensor)) is Tensor  # not a tracer's stand-in
        and dist.is_initialized()
        and bool(job_table().get("layouts", {}).get(_layout_key(_torch.spec_of(tensor))))
    )


def _is_part_of_ours(tensor: Any) -> bool:
    """Or a view of one, such as its transpose."""
    is_real = type(_torch.local_of(tensor)) in (Tensor, WritingThrough)
    return _is_ours(tensor) or (is_real and _is_ours(_torch.view_base(tensor)))


def _fill(operator: Any, args: tuple, kwargs: dict) -> Any:
    """Draw the whole tensor, as one device would, and keep this rank's part."""
    tensor = args[0]
    if not _is_part_of_ours(tensor):
        return _by_default_rules(operator, args, kwargs)
    local = _torch.local_of(tensor)
    if not local.is_meta:
        whole = operator(local.new_empty(tensor.shape), *args[1:], **kwargs)
        local.copy_(own_part(whole, _torch.spec_of(tensor)))
    return tensor


def _draw_like(operator: Any, args: tuple, kwargs: dict) -> Any:
    """On a GPU, DTensor gives each shard numbers of its own without drawing them all."""
    (tensor,) = args
    if not _is_ours(tensor) or not (local := _torch.local_of(tensor)).is_cpu:
        return _by_default_rules(operator, args, kwargs)
    part = own_part(operator(local.new_empty(tensor.shape), **kwargs), _torch.spec_of(tensor))
    return _torch.wrap(part.clone(memory_format=torch.contiguous_format), spec_like(tensor, part.dtype))


def _zeros_like(operator: Any, args: tuple, kwargs: dict) -> Any:
    (tensor,) = args
    if not _is_ours(tensor):
        return _by_default_rules(operator, args, kwargs)
    zeros = operator(_torch.local_of(tensor), **kwargs)
    return placed_beside(_torch.wrap(zeros, spec_like(tensor, zeros.dtype)), tensor)


def _any(operator: Any, args: tuple, kwargs: dict) -> Any:
    """`trunc_normal_` draws again while any value is out of range, so all ranks must see the same answer."""
    (mask,) = args
    if sys._getframe(1).f_globals["__name__"] != "torch.nn.init" or not _is_ours(mask):
        return _by_default_rules(operator, args, kwargs)
    found = _torch.local_of(mask).any().to(device_of(mask.device_mesh), torch.int32)
    for group in mask.device_mesh.get_all_groups():
        dist.all_reduce(found, group=group)
    return found.bool()


def _view(operator: Any, args: tuple, kwargs: dict) -> Any:
    tensor = args[0]
    is_recorded = torch.is_grad_enabled() and tensor.requires_grad  # so that autograd refuses a write
    view = None
    if not is_recorded and not tensor.is_meta and _is_part_of_ours(tensor):
        leaves = torch.is_inference_mode_enabled() and not tensor.is_inference()
        # A view shares its base's version, which a tensor made in inference mode cannot.
        with torch.inference_mode(False) if leaves else nullcontext(), torch.no_grad():
            view = VIEWS[operator](*args, **kwargs)
    return _by_default_rules(operator, args, kwargs) if view is None else view


def _set_data(tensor: DTensor, value: Any) -> None:
    """`Tensor`'s own setter changes only the wrapper, which holds no values."""
    set_wrapper, spec = Tensor.data.__set__, _torch.spec_of(tensor)  # type: ignore[attr-defined]
    if not _is_ours(tensor) or not isinstance(value, Tensor) or not value.numel():
        return set_wrapper(tensor, value)
    if not isinstance(value, DTensor) or (value.device_mesh, value.shape) != (spec.mesh, spec.shape):
        raise ShardwiseError(
            f"The .data of a sharded tensor of shape {tuple(spec.shape)} must stay a DTensor of that shape on its "
            "mesh. Change the model before sharding it, or assign a distribute_tensor."
        )
    if value.placements != spec.placements:
        value = value.redistribute(placements=spec.placements).detach()
    set_wrapper(tensor, value)
    old, new = _torch.local_of(tensor), _torch.local_of(value)
    new = new.detach() if type(new) is Tensor else new.clone()  # a collective may still be filling a subclass
    if _place_of(new) != _place_of(old):  # or the model would bind again for nothing
        _torch.replace_local(tensor, new, _torch.make_spec(spec.mesh, spec.placements, spec.shape, value.dtype))


def _place_of(tensor: Tensor) -> tuple:
    return _torch.storage_id(tensor), tensor.storage_offset(), tensor.stride(), tensor.dtype


def _fill_with(operator: Any, args: tuple, kwargs: dict) -> Any:
    if any(isinstance(tensor, DTensor) and is_partial(_torch.spec_of(tensor)) for tensor in args):
        return _by_default_rules(operator, args, kwargs)
    operator(*map(_torch.local_of, args))
    return args[0]


def _on_lists_of_parts(operator: Any, args: tuple, kwargs: dict) -> Any:
    """Where the tensors at each position are placed alike, the positions need have nothing in common."""
    lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)]
    is_simple = not any(isinstance(arg, DTensor) or (isinstance(arg, Tensor) and arg.ndim) for arg in args)
    if not is_simple or len({*map(len, lists)}) > 1 or not all(map(_are_placed_alike, *lists)):
        return _by_default_rules(operator, args, kwargs)
    parts = [list(map(_torch.local_of, arg)) if isinstance(arg, list) else arg for arg in args]
    if (results := operator(*parts, **{name: _torch.local_of(value) for name, value in kwargs.items()})) is None:
        return None
    return [
        _torch.wrap(result, spec_like(first, result.dtype)) if isinstance(first, DTensor) else result
        for result, first in zip(results, lists[0], strict=True)
    ]


def _are_placed_alike(first: Tensor, *others: Tensor) -> bool:
    if not isinstance(first, DTensor):
        return not any(isinstance(other, DTensor) for other in others)
    spec = _torch.spec_of(first)
    for other in others:
        if isinstance(other, DTensor):
            if (theirs := _torch.spec_of(other)) is not spec and _layout_key(theirs) != _layout_key(spec):
                return False
        elif other.ndim:
            return False
    return not is_partial(spec)


def _by_default_rules(operator: Any, args: tuple, kwargs: dict) -> Any:
    handlers = _torch.dtensor_handlers()
    handler = handlers.pop(operator, None)
    try:
        return operator(*args, **kwargs)
    finally:
        if handler:
            handlers[operator] = handler
