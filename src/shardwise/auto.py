"""`auto_shard`: one call that splits and shards a whole model."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise.engine.blocks import choose_blocks
from shardwise.engine.broadcast import broadcast_if_alike
from shardwise.engine.sharding import fully_shard
from shardwise.mesh import DataMesh, default_mesh, grid_mesh
from shardwise.tensor_parallel import parallelize_module
from shardwise.tensor_parallel.plans import choose_plan


def auto_shard[Module: nn.Module](model: Module, *, tensor_parallel: int = 1, **options: Any) -> Module:
    """Apply `fully_shard`, with `options`, to the model's repeated blocks and then to the model itself.

    A Hugging Face model names its blocks' classes. In any other model, blocks are the entries of its
    `ModuleList`s, `ModuleDict`s and `Sequential`s. Modules that are already sharded are left as they are.

    With `tensor_parallel=N`, each N neighbouring ranks first split the model's layers among them, by the model's
    `tp_plan` if it has one. They must then train on the same batch: this rank's is number `rank // N`. A `mesh`,
    if given, has named dimensions of which the last is for tensor parallelism.
    """
    if type(tensor_parallel) is not int or tensor_parallel < 1:
        raise ValueError(f"tensor_parallel must be a positive number of ranks, but is {tensor_parallel!r}.")
    if tensor_parallel > 1:
        options["mesh"] = _split(model, tensor_parallel, options.get("mesh"))
    elif options.get("mesh") is None:
        options["mesh"] = default_mesh()
    for block in choose_blocks(model):
        fully_shard(block, **options)
    return fully_shard(model, **options)


def _split(model: nn.Module, size: int, mesh: DeviceMesh | None) -> DeviceMesh:
    """Apply tensor parallelism, and give the mesh that is left to shard over."""
    mesh = grid_mesh(("dp", "tp"), size) if mesh is None else mesh
    if mesh.ndim < 2 or mesh.mesh_dim_names is None or mesh.shape[-1] != size:
        raise ValueError(
            f"With tensor_parallel={size}, the mesh needs named dimensions, such as ('dp', 'tp'), of which the last "
            f"has size {size}, but it is {mesh}. Leave it out to have one made."
        )
    if not (plan := choose_plan(model)):
        raise ValueError(f"Found no layer to split in this {type(model).__name__}. Leave tensor_parallel out.")
    *others, last = mesh.mesh_dim_names
    parallelize_module(model, mesh[last], plan)
    whole = [(name, t) for name, t in (*model.named_parameters(), *model.named_buffers()) if not isinstance(t, DTensor)]
    broadcast_if_alike(whole, DataMesh(mesh[last], shards=False))
    return mesh[tuple(others)]
