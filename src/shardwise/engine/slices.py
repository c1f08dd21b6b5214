"""Rows and slices of a DTensor through which a write reaches the shards, as a write to any view should.

To index a dimension that is cut, DTensor gathers a copy, so `weight[2:5] = 0` would change nothing. These functions
are for use outside autograd, and give None where DTensor's own rule is right.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwise import _torch
from shardwise.containers import find_tensors, map_tensors
from shardwise.layout import chunk_ranges
from shardwise.mesh import device_of
from shardwise.parts import cuts_of, joined_parts, own_part

aten = torch.ops.aten


def _select(tensor: DTensor, dim: int, index: int) -> DTensor | None:
    """The rank that owns the row gets a true view of it, and the others a copy."""
    cuts = cuts_of(_torch.spec_of(tensor)) if -tensor.ndim <= dim < tensor.ndim else None
    if cuts is None or not -tensor.size(dim) <= index < tensor.size(dim):
        return None
    mesh, local, dim = tensor.device_mesh, _torch.local_of(tensor), dim % tensor.ndim
    others = {axis: cut - (cut > dim) for axis, cut in cuts if cut != dim}
    if len(set(others.values())) < len(others):  # their order would be lost
        return _view_of_copy(tensor, None, aten.select.int, dim, index)
    owners, place, length = {}, index % tensor.size(dim), tensor.size(dim)
    for axis in (axis for axis, cut in cuts if cut == dim):
        ranges = chunk_ranges(length, mesh.size(axis))
        owners[axis], place = divmod(place, len(ranges[0]))
        length = len(ranges[owners[axis]])
    is_mine = all(mesh.get_local_rank(axis) == owner for axis, owner in owners.items())
    row = local.select(dim, place) if is_mine else local.new_empty(_without(local.shape, dim))
    sent = row.to(device_of(mesh), copy=True, memory_format=torch.contiguous_format)
    for axis, owner in owners.items():
        dist.broadcast(sent, group=mesh.get_group(axis), group_src=owner)
    placements = [Shard(others[axis]) if axis in others else Replicate() for axis in range(mesh.ndim)]
    spec = _torch.make_spec(mesh, placements, _without(tensor.shape, dim), tensor.dtype)
    return _torch.wrap(row if is_mine else row.copy_(sent), spec)


def _slice(tensor: DTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if -tensor.ndim <= dim < tensor.ndim and len(range(tensor.size(dim))[start:end:step]) == tensor.size(dim):
        return None
    return _view_of_copy(tensor, dim, aten.slice.Tensor, dim, start, end, step)


def _split(tensor: DTensor, sizes: int | list[int], dim: int = 0) -> Any:
    return _view_of_copy(tensor, dim, torch.split, sizes, dim)


def _diagonal(tensor: DTensor, *args: int) -> Any:
    return _view_of_copy(tensor, None, aten.diagonal.default, *args)


VIEWS: dict[Any, Any] = {
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.diagonal.default: _diagonal,
}


def _view_of_copy(tensor: DTensor, dim: int | None, view: Any, *args: Any) -> Any:
    """`view` of the tensor, once that is gathered along `dim`, or along all dimensions."""
    mesh, local, shape = tensor.device_mesh, _torch.local_of(tensor), tensor.shape
    cuts = cuts_of(_torch.spec_of(tensor)) or ()
    if not (joined := {axis: cut for axis, cut in cuts if dim in (None, cut, cut - tensor.ndim)}):
        return None
    gone = [placement if axis in joined else Replicate() for axis, placement in enumerate(tensor.placements)]
    left = [Replicate() if axis in joined else placement for axis, placement in enumerate(tensor.placements)]
    sizes = [shape[each] if each in joined.values() else size for each, size in enumerate(local.shape)]
    spec = _torch.make_spec(mesh, gone, sizes, tensor.dtype)
    if all(mesh.size(axis) == 1 for axis in joined):
        whole = local
    else:
        copy = joined_parts(local.to(device_of(mesh)), spec).to(local.device)
        whole = WritingThrough.over(copy, _Origin(local, own_part(copy, spec)))

    def wrap(part: Tensor, like: Tensor) -> DTensor:
        return _torch.wrap(part, _torch.spec_with_strides(mesh, left, like))

    parts, likes = view(whole, *args), view(torch.empty(shape, dtype=tensor.dtype, device="meta"), *args)
    return wrap(parts, likes) if isinstance(parts, Tensor) else list(map(wrap, parts, likes))


class _Origin(NamedTuple):
    shard: Tensor
    in_copy: Tensor


class WritingThrough(Tensor):
    """A view of a gathered copy. After each write to it, this rank's part of the copy goes back to the shard."""

    plain: Tensor
    origin: _Origin
    __torch_function__ = _torch.no_torch_function

    @classmethod
    def over(cls, plain: Tensor, origin: _Origin) -> Tensor:
        tensor = plain.as_subclass(cls)
        tensor.plain, tensor.origin = plain, origin
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        written = [t for t in find_tensors(_torch.written_arguments(operator, args, kwargs or {})) if type(t) is cls]
        for shard, in_copy in (tensor.origin for tensor in written):
            in_copy.copy_(shard)  # which may have changed since it was gathered
        plain_args, plain_kwargs = map_tensors(lambda t: t.plain if type(t) is cls else t, (args, kwargs or {}))
        result = operator(*plain_args, **plain_kwargs)
        for shard, in_copy in (tensor.origin for tensor in written):
            shard.copy_(in_copy)
        if operator.is_view:
            return map_tensors(lambda view: cls.over(view, args[0].origin), result)
        return next((tensor for tensor in written if tensor.plain is result), result)

    # What leaves the DTensor is an ordinary tensor. `full_tensor` ends with `view_as`, and should give a copy.

    def view_as(self, other: Tensor) -> Tensor:
        return self.plain.view(other.shape)

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain.numpy(force=force)

    def tolist(self) -> Any:
        return self.plain.tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)


def _without(shape: torch.Size, dim: int) -> torch.Size:
    return shape[:dim] + shape[dim + 1 :]
