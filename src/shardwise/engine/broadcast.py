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


def broadcast(tensors: Sequence[Tensor], mesh: DataMesh) -> None:
    """Overwrite `tensors` with those of the mesh's first rank."""
    batches, device = defaultdict(list), device_of(mesh.mesh)
    for index, tensor in enumerate(tensors):
        if not tensor.is_meta and _torch.local_of(tensor).numel():
            # Through `.data`, so that a graph which saved a buffer can still run its backward.
            batches[tensor.dtype if tensor.numel() < PACK_BELOW_NUMEL else index].append(_torch.local_of(tensor).data)
    for batch in batches.values():
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in batch])
        for group in mesh.replica_groups:
            if is_small(device, flat.nbytes):
                sizes = [len(flat), *[0] * (group.size() - 1)]
                flat = join_small("a broadcast", group, flat[: sizes[group.rank()]], 0, sizes)
            else:
                dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)
        parts = flat.split([tensor.numel() for tensor in batch])
        _torch.foreach_copy_(batch, [part.view_as(tensor) for part, tensor in zip(parts, batch, strict=True)])
