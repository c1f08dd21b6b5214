"""`replicate`: plain data parallelism, as a unit that is placed `Replicate()`."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from shardwise.engine.broadcast import broadcast_if_alike
from shardwise.engine.claiming import buffers_of, claim
from shardwise.engine.module import become_unit, check_can_become_unit
from shardwise.engine.unit import Options, Unit
from shardwise.mesh import DataMesh, default_mesh, device_of, job_device_type
from shardwise.policies import MixedPrecisionPolicy, own_precision

# DDP arguments whose effect is always on here, or that only tune DDP's own buffers.
NO_EFFECT = {
    "batched_grad_copy",
    "check_reduction",
    "dim",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "skip_all_reduce_unused_params",
}


def replicate[Module: nn.Module](
    module: Module,
    ignored_modules: Iterable[nn.Module] | None = None,
    *,
    device_mesh: DeviceMesh | None = None,
    process_group: ProcessGroup | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),
    init_sync: bool = True,
    broadcast_buffers: bool | None = None,
    forward_sync_buffers: bool | None = None,
    bucket_cap_mb: float | None = None,
    static_graph: bool = False,
    **ddp_arguments: Any,
) -> Module:
    """Keep a whole copy of the module on every rank and average its gradients, in place.

    Parameters become DTensors placed `Replicate()`, so make the optimizer afterwards.

    Args:
        module: The module. Parts that are already sharded or replicated are left alone.
        ignored_modules: Modules whose parameters are not moved, broadcast or averaged.
        device_mesh: The ranks to average over; by default all.
        process_group: The same, as a process group.
        mp_policy: The types to compute and reduce in.
        init_sync: Start from the first rank's parameters and buffers.
        broadcast_buffers: Unless False, take the first rank's buffers at the start and before each forward.
        forward_sync_buffers: Overrides `broadcast_buffers` for the forwards alone.
        bucket_cap_mb: Gradients are averaged in pieces of about this size (25) while backward goes on.
        static_graph: See `FSDPModule.set_static_graph`.
        ddp_arguments: DDP's other arguments. Those that would change the result raise.
    """
    check_can_become_unit([module], "replicate")
    if device_mesh is not None and process_group is not None:
        raise ValueError("Give replicate either device_mesh or process_group, not both.")
    mesh = DataMesh(mesh_for(module, process_group) if device_mesh is None else device_mesh, shards=False)
    _check_ddp_arguments(ddp_arguments, device_of(mesh.mesh))

    syncs_buffers = broadcast_buffers is not False
    options = Options(
        reshard_after_forward=False,
        static_graph=static_graph,
        bucket_bytes=max(int((bucket_cap_mb or 25) * 2**20), 1),
        broadcasts_buffers=syncs_buffers if forward_sync_buffers is None else forward_sync_buffers,
    )
    unit, ignored = Unit([module], mesh, options, own_precision(mp_policy)), list(ignored_modules or ())
    claim(unit, lambda _: (mesh, 0), [parameter for other in ignored for parameter in other.parameters()], ignored)
    become_unit(unit)
    if init_sync:
        own = set(buffers_of(unit) if syncs_buffers else ())
        buffers = [(name, buffer) for name, buffer in module.named_buffers() if buffer in own]
        broadcast_if_alike([*((parameter.name, parameter.sharded) for parameter in unit.parameters), *buffers], mesh)
    return module


def mesh_for(module: nn.Module, group: ProcessGroup | None, device_type: str | None = None) -> DeviceMesh:
    """The group's ranks, or all, in a line."""
    # As under DDP, a CPU model in a gloo job stays on the CPU even if the machine has GPUs.
    over_gloo = dist.is_initialized() and dist.get_backend(group) == "gloo"
    if device_type is None and over_gloo and all(parameter.is_cpu for parameter in module.parameters()):
        device_type = "cpu"
    if group is None:
        return default_mesh(device_type)
    return DeviceMesh.from_group(group, device_type or job_device_type())


def _check_ddp_arguments(arguments: dict[str, Any], device: torch.device) -> None:
    for name, value in arguments.items():
        if value is None or name in NO_EFFECT:
            continue
        if name not in ("device_id", "device_ids", "output_device"):
            raise TypeError(f"replicate does not support the argument {name}. Leave it out.")
        for given in value if isinstance(value, list | tuple) else [value]:
            named = torch.device(device.type, given) if isinstance(given, int) else torch.device(given)
            if named.type != device.type or named.index not in (None, device.index):
                raise ValueError(f"{name} is {named}, but this rank computes on {device}. Call torch.cuda.set_device.")
