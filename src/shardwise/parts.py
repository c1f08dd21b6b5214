"""Which part of a whole tensor a rank of a DTensor holds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from shardwise import _torch
from shardwise.layout import chunk_box, chunk_sizes


def is_partial(spec: _torch.Spec) -> bool:
    return any(placement.is_partial() for placement in spec.placements)


def cuts_of(spec: _torch.Spec) -> list[tuple[int, int]] | None:
    """Pairs of a mesh dimension and the tensor dimension that it chunks, in the order of cutting.

    Sharding cuts what tensor parallelism left, which a strided placement records. None for any other layout.
    """
    if is_partial(spec):
        return None
    placements: list[Any] = list(spec.placements)
    strided = [axis for axis, placement in enumerate(placements) if isinstance(placement, _torch.StridedShard)]
    plain = [axis for axis, placement in enumerate(placements) if type(placement) is Shard]
    cuts, pieces = [], [1] * len(spec.shape)
    for axis in (*plain, *reversed(strided)):
        dim = placements[axis].dim % len(spec.shape)
        if getattr(placements[axis], "split_factor", pieces[dim]) != pieces[dim]:
            return None
        cuts.append((axis, dim))
        pieces[dim] *= spec.mesh.size(axis)
    return cuts


def place_in(mesh: DeviceMesh) -> list[int]:
    """Which parts this rank holds. Collectives go by a group's order, which need not be that of `get_coordinate`."""
    return [mesh.get_local_rank(axis) for axis in range(mesh.ndim)]


def ranks_by_place(mesh: DeviceMesh) -> Tensor:
    """The mesh's ranks, each at its `place_in`. PyTorch sorts those of the groups that it makes."""
    ranks = mesh.mesh
    for axis in range(mesh.ndim):
        order = [] if mesh.get_coordinate() is None else dist.get_process_group_ranks(mesh.get_group(axis))
        ranks = ranks.sort(axis).values if order == sorted(order) else ranks
    return ranks


def own_part(whole: Tensor, spec: _torch.Spec) -> Tensor:
    """This rank's part of `whole`, found without communication."""
    if (cuts := cuts_of(spec)) is None:
        return _torch.local_of(distribute_tensor(whole, spec.mesh, spec.placements, src_data_rank=None))
    for dim, rows in enumerate(chunk_box(whole.shape, spec.mesh.shape, cuts, place_in(spec.mesh))):
        whole = whole.narrow(dim, rows.start, len(rows))
    return whole


def join_over(group: dist.ProcessGroup, part: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    def gather(slots: Tensor) -> None:
        dist.all_gather(list(slots), slots[group.rank()].clone(), group=group)

    return joined_along(part, dim, sizes, group.rank(), gather)


def joined_parts(local: Tensor, spec: _torch.Spec, join: Callable[..., Tensor] = join_over) -> Tensor:
    """The whole tensor of which `local` is this rank's part. All the mesh's ranks must call this."""
    if (cuts := cuts_of(spec)) is None:
        return _torch.wrap(local, spec).full_tensor()
    shape, steps = list(spec.shape), []
    for axis, dim in cuts:
        sizes = chunk_sizes(shape[dim], spec.mesh.size(axis))
        shape[dim] = sizes[spec.mesh.get_local_rank(axis)]
        steps += [(spec.mesh.get_group(axis), dim, sizes)] * (len(sizes) > 1)
    for group, dim, sizes in reversed(steps):
        local = join(group, local, dim, sizes)
    return local


def joined_along(part: Tensor, dim: int, sizes: Sequence[int], rank: int, gather: Callable[[Tensor], object]) -> Tensor:
    """All ranks' parts, of lengths `sizes`, end to end. `gather` fills the other ranks' slots in a stack of them."""
    slots = part.new_empty(len(sizes), *part.shape[:dim], max(sizes), *part.shape[dim + 1 :])
    slots[rank].narrow(dim, 0, sizes[rank]).copy_(part)
    if slots.numel():
        gather(slots)
    if min(sizes) == max(sizes):
        return slots.movedim(0, dim).flatten(dim, dim + 1).contiguous().detach()
    return torch.cat([slot.narrow(dim, 0, size) for slot, size in zip(slots, sizes, strict=True)], dim)


def copy_to(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A contiguous copy. Of a DTensor, only this rank's part moves."""
    local = _torch.local_of(tensor).to(device, copy=True, memory_format=torch.contiguous_format)
    return _torch.wrap(local, _torch.spec_of(tensor)) if isinstance(tensor, DTensor) else local


def spec_like(tensor: DTensor, dtype: torch.dtype) -> _torch.Spec:
    spec = _torch.spec_of(tensor)
    return spec if dtype == tensor.dtype else _torch.make_spec(spec.mesh, spec.placements, spec.shape, dtype)
