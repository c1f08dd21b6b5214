"""Several tensors in one buffer."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.layout import Layout

_FILLED = "shardwise_filled_bytes"
COPY_ALONE_FROM_NUMEL = 1 << 15  # in a slot


class Packing:
    """A buffer with a row per rank; each row holds that rank's slot of every tensor, side by side.

            tensor 0   tensor 1
    rank 0 | slot 0   | slot 0 |
    rank 1 | slot 1   | slot 1 |
    """

    def __init__(
        self, layouts: Sequence[Layout], rank: int, dtype: torch.dtype, result_dtype: torch.dtype | None = None
    ) -> None:
        """A reduce sums in `dtype` and gives `result_dtype`, by default the same."""
        self.layouts, self.dtype, self.result_dtype = list(layouts), dtype, result_dtype or dtype
        self.sizes = [layout.slot_numel for layout in layouts]
        self.offsets = [0, *itertools.accumulate(self.sizes)]
        self.width = self.offsets[-1]
        self._row: Tensor | None = None
        shapes = [layout.shard_shape(rank) for layout in layouts]
        strides = [torch.empty(shape, device="meta").stride() for shape in shapes]
        self._shard_views = list(zip(shapes, strides, self.offsets, strict=False))
        self._filled = sum(map(math.prod, shapes))
        self._cut_by_rows = all(layout.shape and not layout.dim for layout in layouts)
        self._fills_slots = self._cut_by_rows and all(cut.numel and cut.is_even for cut in layouts)
        large = itertools.takewhile(lambda cut: not cut.dim and cut.slot_numel >= COPY_ALONE_FROM_NUMEL, layouts)
        self._copied_alone = max((index + 1 for index, cut in enumerate(large) if not cut.is_even), default=0)

    def scaled_early(self, tensors: Sequence[Tensor], scale: float) -> tuple[Sequence[Tensor], float]:
        """The tensors to sum, and the scale that is left. A float16 sum can overflow where the mean would not."""
        if self.dtype == torch.float16 and scale < 1:
            return _torch.foreach_mul(list(tensors), scale), 1.0
        return tensors, scale

    def pack(self, tensors: Sequence[Tensor], out: Tensor, first: int = 0) -> None:
        """Copy whole tensors, which are this packing's from `first` on, into the buffer `out`."""
        if self._fills_slots and not out.is_cpu and all(tensor.dtype is out.dtype for tensor in tensors):
            ranks = out.size(0)  # the usual case, for which a plain `cat` takes half as long to launch on a GPU
            torch.cat([tensor.reshape(ranks, -1) for tensor in tensors], 1, out=out)
            return
        if out.is_cpu and first < self._copied_alone:  # there, `chunk_cat` pads a tensor by making a copy of it
            for tensor in tensors[: (count := self._copied_alone - first)]:
                slots, out = out.tensor_split([self.sizes[first]], 1)
                _copy_to_slots(tensor, self.layouts[first], slots)
                first += 1
            tensors = tensors[count:]
        if not self._cut_by_rows:
            tensors = [_as_rows(*pair) for pair in zip(tensors, self.layouts[first:], strict=False)]
        if len({tensor.dtype for tensor in tensors}) > 1:
            tensors = [tensor.to(self.dtype) for tensor in tensors]
        if filled := [tensor for tensor in tensors if tensor.numel()]:
            _torch.chunk_cat(filled, 0, out.size(0), out=out)

    def new_row(self, device: torch.device) -> Tensor:
        """Memory for a reduce's result.

        On the CPU the last result's memory is reused once nothing refers to it, because fresh pages take three times
        as long to fault in as the sum takes to compute. A GPU's allocator does this by itself, and glibc's does for
        small blocks (see `engine.heap`), but it maps one of over 32 MiB afresh each time.
        """
        if self._row is not None and _torch.is_sole_user_of_storage(self._row):
            return self._row.detach()
        row = torch.empty(self.width, dtype=self.dtype, device=device)
        if row.is_cpu and self._row is None:
            self._row = row.detach()
        return row

    def shards_in(self, row: Tensor) -> list[Tensor]:
        """Views of this rank's shards in its row."""
        start = row.storage_offset()
        if row.nbytes == (memory := row.untyped_storage()).nbytes():
            setattr(memory, _FILLED, self._filled * row.itemsize)
        return [row.as_strided(shape, stride, start + offset) for shape, stride, offset in self._shard_views]


def filled_bytes(memory: torch.UntypedStorage) -> int | None:
    """If it is a row that `shards_in` has cut up, the size of those shards. In a reduce's row, the rest is zeros."""
    return getattr(memory, _FILLED, None)


def _copy_to_slots(tensor: Tensor, layout: Layout, slots: Tensor) -> None:
    for rank, slot in enumerate(slots):
        shard = layout.shard_of(tensor, rank)
        layout.shard_in(slot, rank).copy_(shard)
        slot[shard.numel() :].zero_()


def _as_rows(tensor: Tensor, layout: Layout) -> Tensor:
    return layout.by_rank(tensor) if layout.dim else torch.atleast_1d(tensor)


def owned(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor`, contiguous and safe to change in place. Autograd may hand one gradient to several tensors."""
    if tensor.dtype == dtype and _torch.is_sole_user_of_storage(tensor):
        return tensor
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
