"""Dividing the update of offloaded parameters between the CPU and the GPU, which work on the same host memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.offload import Row
from shardwise.offload.pinned import Lease, any_leases, lease_of

Update = Callable[[list[Row], Tensor | None], None]

# Billions of parameters a second, on an H100's host. Fixed, since the two round differently and runs should repeat.
GPU_RATE, CPU_RATE, THREAD_RATE = 2.5, 3.6, 0.4


def update_on_both(rows: list[Row], found_inf: Tensor | None, update: Update) -> None:
    """`update` is a fused kernel's. Rows that lie wholly on the host are shared out."""
    is_hosted = [row[4] is None and all(map(lease_of, row[:4])) for row in rows] if any_leases() else []
    if not any(is_hosted):
        return update(rows, found_inf)
    hosted, others = ([row for row, hosts in zip(rows, is_hosted, strict=True) if hosts is w] for w in (True, False))
    gpu = _lease(hosted[0][0]).gpu
    gpu.synchronize()
    if found_inf is not None and found_inf.item():
        return None
    for_gpu, for_cpu = _divided(hosted)
    steps = [row[5] for row in hosted]
    stacked = torch.stack(steps)  # each side counts in a copy
    on_gpu, on_cpu = stacked.to(gpu.device, copy=True).unbind(), stacked.to("cpu", copy=True).unbind()
    _torch.foreach_add_(steps, 1)
    update([_seen(hosted[index], Lease.on_gpu, on_gpu[index]) for index in for_gpu], None)
    update(others, None)
    update([_seen(hosted[index], Lease.on_host, on_cpu[index]) for index in for_cpu], None)
    if hosted[0][0].is_cpu:  # so the next to read them will not wait for the stream
        gpu.synchronize()
    return None


def _divided(rows: list[Row]) -> tuple[list[int], list[int]]:
    """Each row, the largest first, goes to the side that would finish it first."""
    rates = GPU_RATE, min(CPU_RATE, THREAD_RATE * torch.get_num_threads())
    shares: tuple[list[int], list[int]] = [], []
    loads = [0, 0]
    for size, index in sorted(((row[0].numel(), index) for index, row in enumerate(rows)), reverse=True):
        side = int((loads[1] + size) / rates[1] < (loads[0] + size) / rates[0])
        shares[side].append(index)
        loads[side] += size
    return shares


def _seen(row: Row, view: Callable[[Lease, Tensor], Tensor], step: Tensor) -> Row:
    return *(view(_lease(tensor), tensor) for tensor in row[:4]), None, step


def _lease(tensor: Tensor) -> Lease:
    lease = lease_of(tensor)
    assert lease is not None
    return lease
