"""Making replicas equal to the first one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _torch
from shardwise.channel.likeness import check_tensors_alike
from shardwise.mesh import DataMesh, device_of
from shardwise.transport import is_small, join_small

PACK_BELOW_NUMEL = 1 << 16


def broadcast_if_alike(named: Iterable[tuple[str, Tensor]], mesh: DataMesh) -> None:
    """As `broadcast`, but raises on all ranks if they have built different tensors."""
    names = {tensor: name for name, tensor in named}
    check_tensors_alike(zip(names.values(), names, strict=True), mesh.replica_groups, device_of(mesh.mesh))
    broadcast(list(names), mesh)


@torch.no_grad()
def broadcast(tensors: Sequence[Tensor], mesh: DataMesh) -> None:
    """Overwrite `tensors` with those of the mesh's first rank."""
    if not (groups := mesh.replica_groups):
        return
    batches, device = defaultdict(list), device_of(mesh.mesh)
    for index, tensor in enumerate(tensors):
        if not (local := _torch.local_of(tensor)).is_meta and local.numel():
            batches[(local.dtype, local.device) if tensor.numel() < PACK_BELOW_NUMEL else index].append(local)
    for batch in batches.values():
        flat = _torch.flatten_tensors(batch).to(device, copy=len(batch) == 1)
        for group in groups:
            if is_small(device, flat.nbytes):
                sizes = [len(flat), *[0] * (group.size() - 1)]
                flat = join_small("a broadcast", group, flat[: sizes[group.rank()]], 0, sizes)
            else:
                dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)
        if any(group.rank() for group in groups):
            # Through `.data`, so that a graph which saved a buffer can still run its backward.
            _torch.foreach_copy_([tensor.data for tensor in batch], _torch.unflatten_tensors(flat, batch))
