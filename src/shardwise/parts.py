"""Which part of a whole tensor a rank of a DTensor holds."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from shardwise import _torch
from shardwise.layout import chunk_ranges


def cuts_of(spec: _torch.Spec) -> list[tuple[int, int]] | None:
    """Pairs of a mesh dimension and the tensor dimension that it chunks, in the order of cutting.

    Sharding cuts what tensor parallelism left, which a strided placement records. None if it means anything else.
    """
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


def own_part(whole: Tensor, spec: _torch.Spec) -> Tensor:
    """This rank's part of `whole`, found without communication."""
    if (cuts := cuts_of(spec)) is None or any(placement.is_partial() for placement in spec.placements):
        return _torch.local_of(distribute_tensor(whole, spec.mesh, spec.placements, src_data_rank=None))
    for axis, dim in cuts:
        rows = chunk_ranges(whole.size(dim), spec.mesh.size(axis))[spec.mesh.get_local_rank(axis)]
        whole = whole.narrow(dim, rows.start, len(rows))
    return whole


def spec_like(tensor: DTensor, dtype: torch.dtype) -> _torch.Spec:
    spec = _torch.spec_of(tensor)
    return spec if dtype == tensor.dtype else _torch.make_spec(spec.mesh, spec.placements, spec.shape, dtype)
