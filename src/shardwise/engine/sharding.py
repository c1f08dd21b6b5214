"""`fully_shard`: checks its arguments and makes a unit."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy as TorchCPUOffloadPolicy
from torch.distributed.fsdp import OffloadPolicy as TorchOffloadPolicy
from torch.distributed.tensor import Shard

from shardwise.engine.claiming import Cut, claim
from shardwise.engine.dtensor_rules import offload_new_state
from shardwise.engine.module import become_unit, check_can_become_unit
from shardwise.engine.unit import Options, Unit
from shardwise.engine.view import ShardedState, state_of
from shardwise.garbage import collections_paused
from shardwise.mesh import DataMesh, default_mesh
from shardwise.policies import (
    CPUOffloadPolicy,
    DataParallelMeshDims,
    MixedPrecisionPolicy,
    OffloadPolicy,
    own_precision,
)


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),
    offload_policy: OffloadPolicy = OffloadPolicy(),
    ignored_params: Collection[nn.Parameter] | None = None,
    dp_mesh_dims: DataParallelMeshDims | None = None,
) -> Any:
    """Split a module's parameters, gradients and optimizer state among ranks, in place.

    The parameters that no inner module has claimed become one unit, which is gathered when the module runs and
    freed after. Apply it to each block and then to the whole model, before making the optimizer.

    Args:
        module: A module, or a list of modules to treat as one unit.
        mesh: A 1D mesh shards over its ranks. A 2D mesh replicates over its first dimension and shards over its
            second. The default is all ranks, and starts the process group if need be.
        reshard_after_forward: True frees the gathered parameters after forward and gathers them again for
            backward; False keeps them. A number keeps one copy among each group of that many ranks, so that
            backward gathers within the group. None means True, except for the outermost module.
        shard_placement_fn: Given a parameter, returns `Shard(dim)`, or None for `Shard(0)`. PyTorch's
            `ShardPlacementResult` also chooses another mesh.
        mp_policy: The types to compute and reduce in.
        offload_policy: `AutoOffloadPolicy()` moves to host memory what the GPU has no room for. `CPUOffloadPolicy()`
            keeps the shards on the CPU.
        ignored_params: Parameters to leave as they are: not sharded, moved or averaged.
        dp_mesh_dims: For parameters that are DTensors on all of `mesh`: which of its dimensions are data-parallel.

    Returns:
        `module`, which is now also an `FSDPModule`.
    """
    modules = _outermost(module) if isinstance(module, list | tuple) else [module]
    check_can_become_unit(modules, "fully_shard")
    mesh = default_mesh() if mesh is None else mesh
    if dp_mesh_dims is None:
        data_mesh = DataMesh.for_sharding(mesh)
    else:
        data_mesh = DataMesh.from_names(mesh, dp_mesh_dims.shard, dp_mesh_dims.replicate)
    if not isinstance(offload_policy, OffloadPolicy | TorchOffloadPolicy):
        raise TypeError(f"offload_policy must be an OffloadPolicy of some kind, but is {offload_policy!r}.")
    if isinstance(offload_policy, TorchCPUOffloadPolicy):
        offload_policy = CPUOffloadPolicy(offload_policy.pin_memory)

    unit = Unit(
        modules,
        data_mesh,
        Options(_checked_reshard_choice(reshard_after_forward, data_mesh.shard_count)),
        own_precision(mp_policy),
        offload_policy,
    )
    shard_unit(unit, lambda parameter: _cut(parameter, data_mesh, shard_placement_fn), ignored_params or ())
    return module


fully_shard.state = state_of  # type: ignore[attr-defined]


@collections_paused()
def shard_unit(unit: Unit, cut: Cut, ignored: Collection[Any], ignored_modules: Collection[nn.Module] = ()) -> None:
    claim(unit, cut, ignored, ignored_modules)
    unit.view = ShardedState(unit)
    become_unit(unit)
    unit.residence.enroll(unit)
    if unit.residence.moves_shards:
        offload_new_state()


def _outermost(modules: Collection[Any]) -> list[Any]:
    if not modules:
        raise ValueError("fully_shard got an empty list of modules.")
    nested = {inner for top in modules if isinstance(top, nn.Module) for inner in top.modules() if inner is not top}
    return [module for module in dict.fromkeys(modules) if module not in nested]


def _checked_reshard_choice(choice: Any, shard_count: int) -> bool | int | None:
    if choice is None or isinstance(choice, bool):
        return choice
    if not isinstance(choice, int) or choice < 1 or shard_count % choice:
        raise ValueError(
            f"reshard_after_forward must be True, False, None or a divisor of the {shard_count} ranks that shard, "
            f"but is {choice!r}."
        )
    return {shard_count: True, 1: False}.get(choice, choice)


def _cut(parameter: nn.Parameter, mesh: DataMesh, choose: Callable[[nn.Parameter], Any] | None) -> tuple[DataMesh, int]:
    placement = choose(parameter) if choose and parameter.ndim else None
    if (info := getattr(placement, "mesh_info", None)) is not None:
        placement, mesh = placement.placement, DataMesh.for_sharding(info.mesh)  # type: ignore[union-attr]
        if info.shard_mesh_dim != mesh.mesh.ndim - 1:
            raise ValueError("its ShardPlacementResult must shard over the last dimension of its mesh")
    if placement is None:
        return mesh, 0
    if type(placement) is not Shard:
        raise ValueError(f"shard_placement_fn must return a Shard or None, but returned {placement!r}")
    return mesh, placement.dim + parameter.ndim if placement.dim < 0 else placement.dim
