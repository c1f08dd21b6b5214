"""How one tensor is cut among ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from torch import Tensor


@lru_cache(maxsize=1024)
def chunk_ranges(length: int, ranks: int) -> tuple[range, ...]:
    """The indices that `torch.chunk` gives each rank; the last ranks may get none."""
    most = -(-length // ranks)
    return tuple(range(length)[rank * most : (rank + 1) * most] for rank in range(ranks))


@lru_cache(maxsize=1024)
def chunk_sizes(length: int, ranks: int) -> tuple[int, ...]:
    return tuple(map(len, chunk_ranges(length, ranks)))


def chunk_box(
    shape: Sequence[int], mesh_shape: Sequence[int], cuts: Sequence[Sequence[int]], coordinate: Sequence[int]
) -> tuple[range, ...]:
    """The indices at one place in a mesh, after chunking along `cuts`: (mesh axis, dimension) pairs, in order."""
    box = list(map(range, shape))
    for axis, dim in cuts:
        part = chunk_ranges(len(box[dim]), mesh_shape[axis])[coordinate[axis]]
        box[dim] = box[dim][part.start : part.stop]
    return tuple(box)


@dataclass(frozen=True)
class Layout:
    """The cut that `torch.chunk` makes, with every rank's *slot* padded to the size of the first.

    Five rows on four ranks, with padding drawn as a dot:

        rank   0     1     2     3
        rows  0 1 | 2 3 | 4 . | . .
    """

    shape: tuple[int, ...]
    ranks: int
    dim: int = 0

    def __post_init__(self) -> None:
        if not self.shape and self.ranks > 1:
            raise ValueError("a tensor with no dimensions cannot be split")
        if not 0 <= self.dim < max(len(self.shape), 1):
            raise ValueError(f"shape {self.shape} has no dimension {self.dim}")
        if self.dim and self.shape[self.dim] % self.ranks:
            raise ValueError(
                f"dimension {self.dim} of shape {self.shape} does not divide among {self.ranks} ranks; "
                "only dimension 0 can be split unevenly"
            )

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def slot_shape(self) -> tuple[int, ...]:
        return self._with_rows(-(-self.shape[self.dim] // self.ranks)) if self.shape else ()

    @cached_property
    def slot_numel(self) -> int:
        return math.prod(self.slot_shape)

    @cached_property
    def padded_numel(self) -> int:
        return self.slot_numel * self.ranks

    @cached_property
    def is_even(self) -> bool:
        return self.numel == self.padded_numel

    def rows(self, rank: int) -> range:
        """The indices along `dim` that `rank` owns; may be empty."""
        return chunk_ranges(self.shape[self.dim], self.ranks)[rank]

    def shard_shape(self, rank: int) -> tuple[int, ...]:
        return self._with_rows(len(self.rows(rank))) if self.shape else ()

    def shard_of(self, full: Tensor, rank: int) -> Tensor:
        """A view of the part of `full` that `rank` owns."""
        if self.ranks == 1:
            return full
        rows = self.rows(rank)
        return full.narrow(self.dim, rows.start, len(rows))

    def shard_in(self, slot: Tensor, rank: int) -> Tensor:
        """A view of `rank`'s shard in its flat slot, without the padding."""
        shape = self.shard_shape(rank)
        return slot[: math.prod(shape)].view(shape)

    def by_rank(self, full: Tensor) -> Tensor:
        """A view of an evenly split tensor with shape `(ranks, *slot_shape)`."""
        return full.unflatten(self.dim, (self.ranks, self.slot_shape[self.dim])).movedim(self.dim, 0)

    def _with_rows(self, rows: int) -> tuple[int, ...]:
        return (*self.shape[: self.dim], rows, *self.shape[self.dim + 1 :])
