"""Page-locked host memory of exact sizes. PyTorch's own allocator rounds each block up to a power of two."""

import contextlib
import mmap
import time
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from shardwise.host_memory import host_available, host_total, usable
from shardwise.offload.gpu import Gpu

_leases: "weakref.WeakValueDictionary[int, Lease]" = weakref.WeakValueDictionary()  # by address
IDLE_SECONDS = 60
_UNCHECKED_BYTES = 1 << 26  # asking how much is available takes longer than locking a small block


class _Block:
    def __init__(self, nbytes: int, gpu: Gpu) -> None:
        mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        with contextlib.suppress(OSError, AttributeError):  # not every system has these
            # A fork, as of a data loader's worker, would copy the pages or leave the GPU with the wrong ones.
            mapping.madvise(mmap.MADV_DONTFORK)
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.memory = torch.frombuffer(mapping, dtype=torch.uint8).zero_()  # on all cores; locking would use one
        self.idle_since = 0.0
        gpu.lock(self.memory)
        weakref.finalize(self, gpu.unlock, self.memory).atexit = False


class Lease:
    """The use of a block, until no tensor over it is left."""

    def __init__(self, memory: Tensor, gpu: Gpu) -> None:
        self.gpu, self._nbytes = gpu, memory.nbytes
        interface = {"shape": (memory.nbytes,), "typestr": "|u1", "data": (memory.data_ptr(), False), "version": 3}
        self.__array_interface__ = self.__cuda_array_interface__ = interface
        _leases[memory.data_ptr()] = self

    def on_host(self, like: Tensor) -> Tensor:
        return _shaped(torch.from_numpy(np.asarray(self)), like)

    def on_gpu(self, like: Tensor) -> Tensor:
        return _shaped(self.gpu.view_of(self), like)

    def is_filled_by(self, tensor: Tensor) -> bool:
        return tensor.nbytes == self._nbytes and tensor.is_contiguous()


def lease_of(tensor: Tensor) -> Lease | None:
    """If the tensor, be it a CPU or a GPU one, is the whole of a leased block."""
    lease = _leases.get(tensor.data_ptr())
    return lease if lease and lease.is_filled_by(tensor) else None


def any_leases() -> bool:
    return bool(_leases)


class PinnedPool:
    """Locking is slow, so blocks are reused. The caller orders the work on them."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._idle: dict[int, list[_Block]] = defaultdict(list)
        self._allowance = 0

    def lease(self, nbytes: int) -> Lease | None:
        """None if the host has no room."""
        if self._idle[nbytes]:
            block = self._idle[nbytes].pop()
        elif self._has_room(nbytes) or (self._drop_idle() and self._has_room(nbytes)):
            block = _Block(nbytes, self._gpu)
        else:
            return None
        lease = Lease(block.memory, self._gpu)
        weakref.finalize(lease, _put_back, block, self._idle[nbytes]).atexit = False
        return lease

    def trim(self) -> None:
        """Give back the blocks that have long lain idle."""
        for blocks in self._idle.values():
            while blocks and time.monotonic() - blocks[0].idle_since > IDLE_SECONDS:
                del blocks[0]

    def _has_room(self, nbytes: int) -> bool:
        if nbytes > self._allowance:
            total = host_total()
            if host_available() - nbytes < (total - usable(total)) // 2:
                return False
            self._allowance = nbytes + _UNCHECKED_BYTES
        self._allowance -= nbytes
        return True

    def _drop_idle(self) -> bool:
        had_any = any(self._idle.values())
        for blocks in self._idle.values():
            blocks.clear()
        return had_any


def _put_back(block: _Block, idle: list[_Block]) -> None:
    block.idle_since = time.monotonic()
    idle.append(block)


def _shaped(memory: Tensor, like: Tensor) -> Tensor:
    """Contiguous. Not a view, which would keep `memory` as a second user of the storage."""
    strides = torch.empty(like.shape, device="meta").stride()
    return memory.new_empty(0, dtype=like.dtype).set_(memory.untyped_storage(), 0, like.shape, strides)
