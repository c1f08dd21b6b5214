"""Clipping by the norm of the whole gradient."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from shardwise import _torch
from shardwise.mesh import device_of
from shardwise.offload import any_leases, local_or_norm
from shardwise.optim.runs import by_type, joined, stretches, with_gradients
from shardwise.transport import is_small, join_small


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale gradients in place so that their norm, over all ranks' shards, is at most `max_norm`.

    Takes the arguments of `torch.nn.utils.clip_grad_norm_`, and any mix of plain parameters and meshes; `foreach`
    makes no difference. All ranks must call it. Returns the norm before clipping, as a plain tensor.
    """
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive or inf, but is {norm_type}.")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    has_stand_ins = norm_type == 2 and any_leases()
    layouts = _local_gradients_by_layout(parameters, has_stand_ins)
    if not layouts:
        return torch.tensor(0.0)
    runs = {layout: joined(gradients) for layout, gradients in layouts.items()}
    total = _combined([_norm(each, mesh, dims, norm_type) for (mesh, dims), each in runs.items()], norm_type)
    if _trains_plain(parameters):  # their gradients may differ between ranks, but all shards need the same factor
        for mesh in dict.fromkeys(mesh for mesh, _ in layouts if mesh is not None):
            total = _over_ranks(total, mesh, range(mesh.ndim), math.inf)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradients' norm is non-finite ({total.item()}), so they cannot be clipped.")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    if factor.is_cpu and factor == 1:  # on the CPU, looking is free and saves a pass over memory
        return total
    if has_stand_ins:
        layouts = _local_gradients_by_layout(parameters, stand_ins=False)
    elif factor.is_cpu and factor.isfinite():  # a NaN would stay in the zeros between gradients
        layouts = runs
    for (device, _), gradients in by_type(chain.from_iterable(layouts.values())).items():
        _torch.foreach_mul_(gradients, factor.to(device))
    return total


def _trains_plain(parameters: list[Tensor]) -> bool:
    if all(map(isinstance, parameters, repeat(DTensor))):
        return False
    return any(each.requires_grad for each in parameters if not isinstance(each, DTensor))


def _local_gradients_by_layout(parameters: list[Tensor], stand_ins: bool) -> dict[tuple, list[Tensor]]:
    """Keyed by mesh and the mesh dimensions that split them."""
    layouts: dict[tuple, list[Tensor]] = defaultdict(list)
    parameters, gradients = with_gradients(parameters)
    for (mesh, placements), stretch in stretches(_layouts_of(gradients)):
        alike = gradients[stretch]
        if any(placement.is_partial() for placement in placements):
            placements = tuple(Replicate() if placement.is_partial() else placement for placement in placements)
            alike = [_redistributed(parameter, placements) for parameter in parameters[stretch]]
        dims = tuple(dim for dim, placement in enumerate(placements) if not placement.is_replicate())
        layouts[mesh, dims] += map(local_or_norm, alike) if stand_ins else _torch.locals_of(alike)
    return layouts


def _layouts_of(gradients: list[Tensor]) -> Iterable[tuple]:
    if all(map(isinstance, gradients, repeat(DTensor))):
        return map(_torch.layout_of_dtensor, gradients)
    return (_torch.layout_of_dtensor(each) if isinstance(each, DTensor) else (None, ()) for each in gradients)


def _redistributed(parameter: Any, placements: tuple) -> Tensor:
    parameter.grad = parameter.grad.redistribute(placements=placements)
    return parameter.grad


def _norm(gradients: list[Tensor], mesh: Any, dims: tuple[int, ...], order: float) -> Tensor:
    parts = []
    for (_, dtype), alike in by_type(gradients).items():
        filled = [gradient for gradient in alike if gradient.numel()] or [alike[0].new_zeros(1)]
        precise = torch.promote_types(dtype, torch.float32)
        parts.append(torch.linalg.vector_norm(torch.stack(_torch.foreach_norm(filled, order, dtype=precise)), order))
    return _over_ranks(_combined(parts, order), mesh, dims, order)


def _over_ranks(norm: Tensor, mesh: Any, dims: Iterable[int], order: float) -> Tensor:
    for group in (mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1):
        # Gathering each rank's norm, unlike a sum of powers or a maximum, neither overflows nor drops a NaN.
        if is_small(device := device_of(mesh), norm.nbytes):
            norms = join_small("clipping", group, norm[None], 0, [1] * group.size())
        else:
            norms = torch.zeros(group.size(), dtype=norm.dtype, device=device)
            norms[group.rank()] = norm
            dist.all_reduce(norms, group=group)
        norm = torch.linalg.vector_norm(norms, order)
    return norm


def _combined(norms: list[Tensor], order: float) -> Tensor:
    if len(norms) == 1:
        return norms[0]
    return torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), order)
