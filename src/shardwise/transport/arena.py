"""Memory that comes and goes while the tensors in it stay."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

ALIGNMENT_BYTES = 256  # matrix kernels are slower on unaligned weights


class Arena:
    """One storage with aligned, flat `parts`, resized to zero and back.

    Views can be taken only while it is allocated, as it is at first, and stay valid after that.
    """

    def __init__(self, sizes: Sequence[int], dtype: torch.dtype, device: torch.device, divisor: int = 1) -> None:
        step = ALIGNMENT_BYTES // dtype.itemsize
        starts = [0, *itertools.accumulate(round_up(size, step) for size in sizes)]
        self.flat = torch.empty(round_up(starts[-1], divisor), dtype=dtype, device=device)
        self.parts = [self.flat[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        self._storage, self._nbytes, self._allocated = self.flat.untyped_storage(), self.flat.nbytes, True

    def allocate(self) -> None:
        if not self._allocated:
            self._storage.resize_(self._nbytes)
            self._allocated = True

    def free(self) -> None:
        if self._allocated:
            self._storage.resize_(0)
            self._allocated = False


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def alias(tensor: Tensor) -> Tensor:
    """The same memory as an unrelated tensor, so that autograd does not notice writes to the original."""
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
