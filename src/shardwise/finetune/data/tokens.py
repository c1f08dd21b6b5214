"""Tokenizing examples into a file, with a mark on each token that is not to be predicted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from shardwise.errors import InputError
from shardwise.finetune.data.chat import Span, written
from shardwise.finetune.data.examples import Chat, Example, Pair, Text
from shardwise.finetune.data.notes import BadRecord, Notes

TOKEN_TYPE, LENGTH_TYPE = np.uint32, np.int64
CONTEXT = TOKEN_TYPE(1 << 31)  # read, but not predicted
CALL_CHARACTERS, CALL_PARTS = 1 << 18, 512  # tokenizers work on a call's texts in parallel


@dataclass
class Tokens:
    """Examples end to end in `path`, and their lengths in `lengths_path`."""

    path: Path
    count: int = 0
    example_count: int = 0
    largest: int = 0
    longest_whole: int = 0  # of the examples that cannot be divided
    digest: str = ""

    @property
    def lengths_path(self) -> Path:
        return self.path.with_suffix(".lengths")

    def lengths(self) -> Iterator[int]:
        with self.lengths_path.open("rb") as file:
            while chunk := file.read(1 << 16):
                yield from np.frombuffer(chunk, LENGTH_TYPE).tolist()


class _Part(NamedTuple):
    """A string of an example."""

    text: str
    learns: bool | list[Span]
    opens: bool = False  # the tokenizer's first token goes before it
    closes: bool = False  # and its last after it


class _End(NamedTuple):
    place: str
    is_divisible: bool


def opening_of(tokenizer: Any) -> list[int]:
    """The token that the tokenizer puts before a text, if it puts one."""
    marked, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
    return marked[:1] if marked[:1] != bare[:1] else []


def write_tokens(
    examples: Iterable[Example], tokenizer: Any, path: Path, notes: Notes, *, limit: int, too_long: str
) -> Tokens:
    """A pair or a conversation of over `limit` tokens is treated as `too_long` says."""
    tokens, digest, overlong = Tokens(path), xxhash.xxh3_64(), _Overlong(limit, too_long, notes)
    with path.open("wb") as file, tokens.lengths_path.open("wb") as lengths:
        start = 0
        for item in _encoded(_parts(examples, tokenizer, notes), tokenizer):
            if not isinstance(item, _End):
                file.write(item.tobytes())
                tokens.count += len(item)
                tokens.largest = max(tokens.largest, int((item & ~CONTEXT).max(initial=0)))
                continue
            length = tokens.count - start
            if not item.is_divisible:
                length = overlong.kept(item.place, length, path, file, start)
                tokens.longest_whole = max(tokens.longest_whole, length)
            tokens.count = start = start + length
            if length:
                lengths.write(LENGTH_TYPE(length).tobytes())
                tokens.example_count += 1
    overlong.refuse_if_any()
    with path.open("rb") as written_file:
        while chunk := written_file.read(1 << 16):
            digest.update(chunk)
    tokens.digest = digest.hexdigest()
    return tokens


class _Overlong:
    def __init__(self, limit: int, action: str, notes: Notes) -> None:
        self._limit, self._action, self._notes = limit, action, notes
        self._count, self._longest, self._first = 0, 0, ""

    def kept(self, place: str, length: int, path: Path, file: BinaryIO, start: int) -> int:
        """How many tokens stay of the example that ends the file."""
        if length <= self._limit:
            return length
        case = f"{place} has {length:,} tokens"
        self._count, self._longest, self._first = self._count + 1, max(self._longest, length), self._first or case
        file.flush()
        head = np.fromfile(path, TOKEN_TYPE, self._limit, offset=start * TOKEN_TYPE().itemsize)
        kept = self._limit if self._action == "cut" and not (head[1:] & CONTEXT).all() else 0
        self._notes.add(f"Cut to {kept:,} tokens" if kept else "Skipped as too long", case)
        file.truncate(file.seek((start + kept) * head.itemsize))
        return kept

    def refuse_if_any(self) -> None:
        if self._count and self._action == "stop":
            others = f" In all {self._count:,} are too long, with up to {self._longest:,}." * (self._count > 1)
            raise InputError(
                f"{self._first}, but a sequence holds {self._limit:,}.{others} Raise --sequence-length if the model "
                "allows it, or pass --too-long cut or --too-long skip."
            )


def _parts(examples: Iterable[Example], tokenizer: Any, notes: Notes) -> Iterator[_Part | _End]:
    for example in examples:
        place = example.place
        if isinstance(example, Text):
            yield _Part("", False, opens=not example.is_alone)
            yield from (_Part(piece, True) for piece in example.pieces)
            yield from (_Part("", True, closes=not example.is_alone), _End(place, True))
        elif isinstance(example, Pair) and not tokenizer.chat_template:
            # Apart, since a prompt is tokenized alone when the model is used.
            yield _Part(example.prompt, False, opens=True)
            yield from (_Part(example.completion, True, closes=True), _End(place, False))
        else:
            try:
                for text, spans in written(_as_chat(example), tokenizer):
                    yield from (_Part(text, spans), _End(place, False))
            except BadRecord as problem:
                notes.bad_record(place, problem)


def _as_chat(example: Pair | Chat) -> Chat:
    if isinstance(example, Chat):
        return example
    turns = {"user": example.prompt, "assistant": example.completion}
    return Chat(example.place, [{"role": role, "content": content} for role, content in turns.items()])


def _encoded(items: Iterator[_Part | _End], tokenizer: Any) -> Iterator[np.ndarray | _End]:
    opening, closing = opening_of(tokenizer), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for several in _calls(items):
        parts = [item for item in several if isinstance(item, _Part)]
        wanted = {"return_offsets_mapping": any(isinstance(part.learns, list) for part in parts)}
        texts = [part.text for part in parts] or [""]
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **wanted)
        indices = iter(range(len(parts)))
        for item in several:
            if isinstance(item, _End):
                yield item
                continue
            index = next(indices)
            ids = np.array(opening * item.opens + encoded["input_ids"][index] + closing * item.closes, TOKEN_TYPE)
            learns = item.learns
            learnt = _within(encoded["offset_mapping"][index], learns) if isinstance(learns, list) else learns
            yield np.where(learnt, ids, ids | CONTEXT)


def _within(offsets: list[Span], spans: list[Span]) -> np.ndarray:
    starts, ends = np.array(offsets).T
    return np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)


def _calls(items: Iterator[_Part | _End]) -> Iterator[list[_Part | _End]]:
    several, characters = [], 0
    for item in items:
        several.append(item)
        characters += len(item.text) if isinstance(item, _Part) else 0
        if characters >= CALL_CHARACTERS or len(several) >= CALL_PARTS:
            yield several
            several, characters = [], 0
    yield several
