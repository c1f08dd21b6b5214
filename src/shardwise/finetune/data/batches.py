"""Each step's rows, and the arrays that a model takes from them. None of it depends on the number of ranks."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardwise.finetune.data.rows import FIRST, ID_BITS, PADDING, Rows, blank_row
from shardwise.finetune.data.tokens import CONTEXT

IGNORED = -100  # cross_entropy's own mark


@dataclass(frozen=True)
class Batch:
    rows: np.ndarray

    @property
    def token_count(self) -> int:
        return int(np.count_nonzero(self.rows & PADDING == 0))

    @property
    def predicted_count(self) -> int:
        return int(np.count_nonzero(self.rows & CONTEXT == 0))

    def split(self, count: int) -> list["Batch"]:
        """A part that would be empty gets a blank row, since every rank must run the model."""
        parts = np.array_split(self.rows, count)
        return [Batch(part if len(part) else blank_row(self.rows.shape[1])[None]) for part in parts]

    def arrays(self) -> np.ndarray:
        """Stacked: the tokens, the token that each must predict, and its position in its example."""
        tokens, columns = (self.rows & ID_BITS).astype(np.int64), np.arange(self.rows.shape[1])
        targets = np.roll(np.where(self.rows & CONTEXT, IGNORED, tokens), -1, axis=1)  # no row's first is predicted
        positions = columns - np.maximum.accumulate(np.where(self.rows & FIRST, columns, 0), axis=1)
        return np.stack([tokens, targets, positions])


@dataclass(frozen=True)
class Batches:
    rows: Rows
    size: int
    seed: int

    @property
    def steps_per_pass(self) -> int:
        return -(-self.rows.count // self.size)

    def after(self, steps: int) -> Iterator[Batch]:
        """Without end. Each pass is shuffled anew, and its last batch is filled from the next."""
        passes, offset = divmod(steps * self.size, self.rows.count)
        orders = itertools.islice(self._orders(), passes, None)
        indices = itertools.chain(next(orders)[offset:], itertools.chain.from_iterable(orders))
        while True:
            yield Batch(self.rows.read(itertools.islice(indices, self.size)))

    def in_order(self) -> Iterator[Batch]:
        """Each row once."""
        for start in range(0, self.rows.count, self.size):
            yield Batch(self.rows.read(range(start, min(start + self.size, self.rows.count))))

    def _orders(self) -> Iterator[np.ndarray]:
        generator = np.random.default_rng(self.seed)
        while True:
            generator.shuffle(order := np.arange(self.rows.count, dtype=np.min_scalar_type(self.rows.count)))
            yield order
