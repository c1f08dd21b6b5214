"""Clipping by the norm of the whole gradient."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from shardwise import _torch
from shardwise.mesh import device_of
from shardwise.offload import any_leases, local_or_norm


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
    kinds = _local_gradients_by_kind(parameters, local_or_norm if has_stand_ins else _torch.local_of)
    if not kinds:
        return torch.tensor(0.0)
    norms = [_norm(gradients, mesh, dims, norm_type) for (mesh, dims, _, _), gradients in kinds.items()]
    total = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradients' norm is non-finite ({total.item()}), so they cannot be clipped.")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    if factor.is_cpu and factor == 1:  # on the CPU, looking is free and saves a pass over memory
        return total
    for gradients in (_local_gradients_by_kind(parameters, _torch.local_of) if has_stand_ins else kinds).values():
        _torch.foreach_mul_(gradients, factor.to(gradients[0].device))
    return total


def _local_gradients_by_kind(
    parameters: list[Tensor], local_of: Callable[[Tensor], Tensor]
) -> dict[tuple, list[Tensor]]:
    """Keyed by mesh, the mesh dimensions that split them, device and type."""
    kinds = defaultdict(list)
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        mesh, dims = None, []
        if isinstance(gradient, DTensor):
            if any(placement.is_partial() for placement in gradient.placements):
                summed = [Replicate() if placement.is_partial() else placement for placement in gradient.placements]
                gradient = parameter.grad = gradient.redistribute(placements=summed)
            mesh = gradient.device_mesh
            dims = [dim for dim, placement in enumerate(gradient.placements) if not placement.is_replicate()]
        local = local_of(gradient)
        kinds[mesh, tuple(dims), local.device, local.dtype].append(local)
    return kinds


def _norm(gradients: list[Tensor], mesh: Any, dims: tuple[int, ...], order: float) -> Tensor:
    filled = [gradient for gradient in gradients if gradient.numel()] or [gradients[0].new_zeros(1)]
    precise = torch.promote_types(filled[0].dtype, torch.float32)
    norm = torch.linalg.vector_norm(torch.stack(_torch.foreach_norm(filled, order, dtype=precise)), order)
    for group in (mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1):
        # Gathering each rank's norm, unlike a sum of powers or a maximum, neither overflows nor drops a NaN.
        norms = torch.zeros(group.size(), dtype=norm.dtype, device=device_of(mesh))
        norms[group.rank()] = norm
        dist.all_reduce(norms, group=group)
        norm = torch.linalg.vector_norm(norms, order)
    return norm
