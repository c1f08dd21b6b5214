"""What offloading needs from CUDA."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.mesh import job_table
from shardwise.sizes import shown_bytes
from shardwise.transport.lanes import Lane, SideStream

_PORTABLE_AND_MAPPED = 3


class Usage(NamedTuple):
    """Bytes in PyTorch's tensors."""

    current: int
    peak: int
    ever: int  # the sum of all allocations so far


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inward: Lane = SideStream(device)
        self.outward: Lane = SideStream(device)

    def usage(self) -> Usage:
        counts = torch.cuda.memory.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]
        return Usage(counts["current"], counts["peak"], counts["allocated"])

    def capacity(self) -> int:
        """What PyTorch holds, and what no one does."""
        reserved = torch.cuda.memory.memory_stats_as_nested_dict(self.device)["reserved_bytes"]["all"]["current"]
        return torch.cuda.mem_get_info(self.device)[0] + reserved

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def lock(self, memory: Tensor) -> None:
        """Page-lock host memory, and give the GPU the same address for it."""
        with torch.cuda.device(self.device):
            code = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE_AND_MAPPED)
        if int(code):
            raise ShardwiseError(
                f"CUDA could not page-lock {shown_bytes(memory.nbytes)} of host memory (error {int(code)}). "
                "Free some, or use CPUOffloadPolicy(pin_memory=False)."
            )

    def unlock(self, memory: Tensor) -> None:
        self.synchronize()
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())

    def view_of(self, lease: Any) -> Tensor:
        """A GPU tensor over locked host memory. Kernels read and write it across the bus."""
        return torch.as_tensor(lease, device=self.device)


def gpu_for(device: torch.device) -> Gpu | None:
    table, key = job_table(), ("gpu", device)
    if key not in table and device.type == "cuda":
        table[key] = Gpu(device)
    return table.get(key)
