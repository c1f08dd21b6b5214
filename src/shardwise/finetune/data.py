"""From a text file to each step's batch."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from shardwise.checkpoint.shard_file import checksum
from shardwise.errors import InputError

PIECE_CHARACTERS = 1 << 16
PIECES_PER_CALL = 16  # tokenizers work on a call's pieces in parallel
TOKEN_TYPE = np.uint32


def read_text(path: Path | None) -> Iterator[str]:
    """The text in pieces that end at line ends where they can, so that memory does not grow with the file."""
    if path is None:
        yield from topics.values()
        return
    is_blank = True
    try:
        with path.open(encoding="utf-8-sig") as file:
            while piece := file.read(PIECE_CHARACTERS) + file.readline(PIECE_CHARACTERS):
                if "\0" in piece:
                    raise InputError(f"{path} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8, without them.")
                is_blank = is_blank and piece.isspace()
                yield piece
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if is_blank:
        raise InputError(f"{path} is empty but for white space. Give --data a file with some text.")


def write_tokens(text: Iterable[str], tokenizer: Any, path: Path) -> tuple[int, int]:
    """Returns the number of tokens and the largest of them."""
    pieces, count, largest = iter(text), 0, 0
    with path.open("wb") as file:
        while several := list(itertools.islice(pieces, PIECES_PER_CALL)):
            encoded = tokenizer(several, add_special_tokens=False, return_attention_mask=False, verbose=False)
            tokens = np.fromiter(itertools.chain.from_iterable(encoded["input_ids"]), TOKEN_TYPE)
            file.write(tokens.tobytes())
            count, largest = count + len(tokens), max(largest, int(tokens.max(initial=0)))
    return count, largest


@dataclass(frozen=True)
class Batches:
    """Windows over a token file, shuffled anew for each pass. They do not depend on the number of ranks.

    Neighbours overlap by a token and the last is moved back to fit, so a pass predicts every token but the first.
    """

    path: Path
    token_count: int
    length: int
    size: int
    seed: int

    @property
    def steps_per_pass(self) -> int:
        return -(-self._window_count // self.size)

    @property
    def digest(self) -> str:
        return checksum(np.memmap(self.path, np.uint8, "r"))

    @property
    def _window_count(self) -> int:
        return -(-(self.token_count - 1) // (self.length - 1))

    def after(self, steps: int) -> Iterator[np.ndarray]:
        """Without end: arrays of shape (size, length)."""
        tokens, generator = np.memmap(self.path, TOKEN_TYPE, "r"), np.random.default_rng(self.seed)
        windows = itertools.chain.from_iterable(generator.permutation(self._window_count) for _ in itertools.count())
        rest = itertools.islice(windows, steps * self.size, None)
        while True:
            starts = np.fromiter(rest, np.int64, self.size) * (self.length - 1)
            starts = starts.clip(max=self.token_count - self.length)
            yield tokens[starts[:, None] + np.arange(self.length)].astype(np.int64)
