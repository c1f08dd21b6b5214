"""Process groups and meshes: the default ones, and what a mesh means for data parallelism."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Placement, Replicate

from shardwise import _torch
from shardwise.restarts import fresh_rendezvous

_job_tables: WeakKeyDictionary[ProcessGroup, dict[Any, Any]] = WeakKeyDictionary()


def job_table() -> dict[Any, Any]:
    """What this rank's models share. It goes with the default process group, so ranks may be threads."""
    assert dist.group.WORLD is not None
    return _job_tables.setdefault(dist.group.WORLD, {})


def started_by_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def default_device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def end_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def start_process_group(device_type: str, **rendezvous: Any) -> None:
    """Join the job that the environment describes, or else make a job of this process alone."""
    if not rendezvous and not started_by_torchrun():
        rendezvous = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    elif not rendezvous and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        rendezvous = fresh_rendezvous()
    if device_type == "cuda" and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo", **rendezvous)
    job_table()["device type"] = device_type


def default_mesh(device_type: str | None = None) -> DeviceMesh:
    """All ranks in a line, on the kind of device that the job was started for."""
    if not dist.is_initialized():
        start_process_group(device_type or default_device_type())
    table, device_type = job_table(), device_type or job_device_type()
    if (key := ("mesh", device_type)) not in table:
        table[key] = init_device_mesh(device_type, (dist.get_world_size(),))
    return table[key]


def grid_mesh(names: tuple[str, str], inner: int, device_type: str | None = None) -> DeviceMesh:
    """All ranks, in rows of `inner` neighbours."""
    line, table = default_mesh(device_type), job_table()
    if line.size() % inner:
        raise ValueError(
            f"{line.size()} ranks do not divide into groups of {inner}. Choose a divisor of {line.size()}."
        )
    if (key := ("mesh", line.device_type, names, inner)) not in table:
        table[key] = init_device_mesh(line.device_type, (line.size() // inner, inner), mesh_dim_names=names)
    return table[key]


def job_device_type() -> str:
    return job_table().get("device type") or default_device_type()


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())


def have_same_ranks(first: DeviceMesh, second: DeviceMesh) -> bool:
    return first is second or torch.equal(first.mesh, second.mesh)  # a mesh builds that tensor anew at each read


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device is going into a CUDA graph instead of running."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@dataclass(frozen=True)
class DataMesh:
    """Ranks that train on different data: the last dimension shards if `shards`, and the others replicate."""

    mesh: DeviceMesh
    shards: bool
    whole: DeviceMesh | None = None  # the larger mesh that `dp_mesh_dims` chose from
    names_in_whole: tuple[str, ...] = ()
    copies: DeviceMesh | None = None  # a tensor-parallel mesh, on which unsplit parameters are to be placed too

    @classmethod
    def for_sharding(cls, mesh: DeviceMesh) -> "DataMesh":
        if mesh.ndim not in (1, 2):
            raise ValueError(
                f"fully_shard needs a 1D or 2D DeviceMesh but got {mesh}. "
                "Pass a slice of it, or name its data-parallel dimensions with dp_mesh_dims."
            )
        return cls(mesh, shards=True)

    @classmethod
    def from_names(cls, whole: DeviceMesh, shard: Any, replicate: Any) -> "DataMesh":
        roles = [(names,) if isinstance(names, str) else tuple(names) for names in (replicate, shard) if names]
        used = tuple(name for names in roles for name in names)
        if unknown := [name for name in used if name not in (whole.mesh_dim_names or ())]:
            raise ValueError(f"dp_mesh_dims names {unknown}, but the mesh's dimensions are {whole.mesh_dim_names}.")
        mesh = _torch.join_meshes([_torch.flatten_mesh(whole[names]) for names in roles])
        return cls(mesh, bool(shard), whole, used)

    def without_sharding(self) -> "DataMesh":
        return replace(self, shards=False)

    @cached_property
    def shard_count(self) -> int:
        return self.mesh.size(self.mesh.ndim - 1) if self.shards else 1

    @cached_property
    def shard_rank(self) -> int:
        return self.mesh.get_local_rank(self.mesh.ndim - 1) if self.shards else 0

    @property
    def is_first(self) -> bool:
        return not any(self.mesh.get_coordinate() or ())

    @property
    def shard_group(self) -> ProcessGroup | None:
        return self.mesh.get_group(self.mesh.ndim - 1) if self.shard_count > 1 else None

    @property
    def replica_groups(self) -> list[ProcessGroup]:
        dims = range(self.mesh.ndim - self.shards)
        return [self.mesh.get_group(dim) for dim in dims if self.mesh.size(dim) > 1]

    @property
    def groups(self) -> list[ProcessGroup]:
        return self.mesh.get_all_groups()

    @cached_property
    def ranks(self) -> frozenset[int]:
        return frozenset(self.mesh.mesh.flatten().tolist())

    def placements(self, along_shards: Placement) -> Sequence[Placement]:
        return [*[Replicate()] * (self.mesh.ndim - 1), along_shards if self.shards else Replicate()]

    def __deepcopy__(self, memo: dict[int, Any]) -> "DataMesh":
        return self
