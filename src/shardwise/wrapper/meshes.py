"""The mesh that the wrapper class's groups, mesh and strategy describe."""

import os
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.channel.bootstrap import share_over_groups
from shardwise.engine.replication import mesh_for
from shardwise.mesh import DataMesh, device_of, grid_mesh
from shardwise.wrapper.options import ShardingStrategy

HYBRID = (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2)


def choose_mesh(
    module: nn.Module, strategy: ShardingStrategy, groups: Any, mesh: DeviceMesh | None, device_id: Any
) -> DataMesh:
    if groups is not None and mesh is not None:
        raise ValueError("Give FullyShardedDataParallel either process_group or device_mesh, not both.")
    device_type = None if device_id is None else _use_device(device_id)
    if mesh is None and isinstance(groups, tuple | list):
        shard, replicate = groups
        line = mesh_for(module, shard, device_type)
        rows = share_over_groups(dist.get_process_group_ranks(shard), [replicate], device_of(line))
        mesh = DeviceMesh.from_group([replicate, shard], line.device_type, rows, mesh_dim_names=("replicate", "shard"))
    elif mesh is None:
        mesh = mesh_for(module, groups, device_type)
        if strategy in HYBRID and groups is None:
            per_host = int(os.environ.get("LOCAL_WORLD_SIZE", mesh.size()))
            mesh = grid_mesh(("replicate", "shard"), per_host, mesh.device_type)
    if device_type not in (None, mesh.device_type):
        raise ValueError(f"device_id is a {device_type} device, but device_mesh is on {mesh.device_type}.")
    if strategy is not ShardingStrategy.NO_SHARD and mesh.ndim != 1 + (strategy in HYBRID):
        raise ValueError(
            f"{strategy.name} does not fit {mesh}. A hybrid strategy takes a 2D (replicate, shard) mesh or a "
            "(shard, replicate) pair of groups, and the others take a 1D mesh or one group."
        )
    data = DataMesh(mesh, shards=strategy is not ShardingStrategy.NO_SHARD)
    return replace(data, copies=_tensor_parallel_mesh(module, mesh))


def _use_device(device_id: Any) -> str:
    device = torch.device("cuda", device_id) if isinstance(device_id, int) else torch.device(device_id)
    if device.type != "cpu" and device.index is not None:
        torch.get_device_module(device).set_device(device)
    return device.type


def _tensor_parallel_mesh(module: nn.Module, mesh: DeviceMesh) -> DeviceMesh | None:
    """The other dimension of the mesh's parent, if the module is split over it."""
    own = set(mesh.mesh_dim_names or ())
    for parameter in module.parameters():
        if isinstance(parameter, DTensor) and _torch.root_mesh(parameter.device_mesh) is _torch.root_mesh(mesh):
            names = parameter.device_mesh.mesh_dim_names or ()
            if len(others := [name for name in names if name not in own]) == 1:
                return parameter.device_mesh if len(names) == 1 else _torch.root_mesh(mesh)[others[0]]
    return None
