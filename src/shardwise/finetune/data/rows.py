"""Laying examples out in rows of one length, in a file."""

import bisect
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from shardwise.finetune.data.tokens import CONTEXT, TOKEN_TYPE, Tokens

FIRST, PADDING = TOKEN_TYPE(1 << 30), TOKEN_TYPE(1 << 29)
ID_BITS = PADDING - 1
PIECES_AT_ONCE = 4096  # more would pack a little tighter
TOKEN_BYTES = TOKEN_TYPE().itemsize

Piece = tuple[int, int]  # its start and length in the token file


@dataclass
class Rows:
    path: Path
    length: int
    count: int = 0
    piece_count: int = 0

    @property
    def is_packed(self) -> bool:
        return self.piece_count > self.count

    def read(self, indices: Iterable[int]) -> np.ndarray:
        size = self.length * TOKEN_BYTES
        with self.path.open("rb", buffering=0) as file:
            data = b"".join(os.pread(file.fileno(), size, int(index) * size) for index in indices)
        return np.frombuffer(data, TOKEN_TYPE).reshape(-1, self.length)


def blank_row(length: int) -> np.ndarray:
    return np.full(length, PADDING | CONTEXT)


def pieces_of(lengths: Iterable[int], longest: int) -> Iterator[Piece]:
    """A long text is divided. Its pieces overlap by a token, so that each token but its first is predicted once."""
    start = 0
    for length in lengths:
        yield from ((start + offset, min(longest, length - offset)) for offset in range(0, length - 1, longest - 1))
        start += length


def packed(pieces: Sequence[Piece], length: int) -> list[list[Piece]]:
    """The longest first, each into the fullest row that has room."""
    rows: list[list[Piece]] = []
    rooms: list[tuple[int, int]] = []  # in order: a row's free tokens, and its index
    for piece in sorted(pieces, key=lambda piece: -piece[1]):
        if (found := bisect.bisect_left(rooms, (piece[1], 0))) < len(rooms):
            room, index = rooms.pop(found)
        else:
            room, index = length, len(rows)
            rows.append([])
        rows[index].append(piece)
        bisect.insort(rooms, (room - piece[1], index))
    return rows


def write_rows(tokens: Tokens, length: int, *, packs: bool, holdout: float = 0, seed: int = 0) -> tuple[Rows, Rows]:
    """The rows to train on, and those of a random share of the pieces, which is at least one if it is not 0."""
    left = sum(1 for _ in pieces_of(tokens.lengths(), length))
    to_hold, generator = max(round(left * holdout), holdout > 0), np.random.default_rng([seed, 1])
    sides = Rows(tokens.path.with_suffix(".rows"), length), Rows(tokens.path.with_suffix(".held"), length)
    pieces = pieces_of(tokens.lengths(), length)
    with ExitStack() as stack:
        source = stack.enter_context(tokens.path.open("rb"))
        files = [stack.enter_context(side.path.open("wb")) for side in sides]
        while several := list(islice(pieces, PIECES_AT_ONCE)):
            is_held = generator.permutation(len(several)) < (held := round(to_hold * len(several) / left))
            to_hold, left = to_hold - held, left - len(several)
            for side, file, wanted in zip(sides, files, (~is_held, is_held), strict=True):
                chosen = [piece for piece, is_wanted in zip(several, wanted, strict=True) if is_wanted]
                for row in packed(chosen, length) if packs else [[piece] for piece in chosen]:
                    file.write(_row_of(row, source, length).tobytes())
                    side.count, side.piece_count = side.count + 1, side.piece_count + len(row)
    tokens.path.unlink()
    return sides


def _row_of(pieces: list[Piece], source: BinaryIO, length: int) -> np.ndarray:
    row, at = blank_row(length), 0
    for start, size in pieces:
        row[at : at + size] = np.frombuffer(
            os.pread(source.fileno(), size * TOKEN_BYTES, start * TOKEN_BYTES), TOKEN_TYPE
        )
        row[at] |= FIRST | CONTEXT
        at += size
    return row
