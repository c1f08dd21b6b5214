"""The data of a job, tokenized for its model and checked against it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import InputError
from shardwise.finetune.data.examples import read_examples
from shardwise.finetune.data.files import find_files
from shardwise.finetune.data.notes import Notes
from shardwise.finetune.data.rows import Rows, write_rows
from shardwise.finetune.data.tokens import Tokens, write_tokens
from shardwise.finetune.models import ModelSource
from shardwise.finetune.packing import is_known_to_pack
from shardwise.finetune.request import DEFAULT_SEQUENCE_LENGTH, LONGEST_DEFAULT_LENGTH, Request

LENGTH_STEP = 64


@dataclass(frozen=True)
class Dataset:
    training: Rows
    held_out: Rows | None
    tokens: Tokens
    eval_tokens: Tokens | None
    notes: Notes

    @property
    def has_replies(self) -> bool:
        return self.tokens.longest_whole > 0

    @property
    def is_packed(self) -> bool:
        return any(rows is not None and rows.is_packed for rows in (self.training, self.held_out))


def prepare_dataset(request: Request, source: ModelSource, scratch: Path) -> Dataset:
    most = source.longest_sequence
    if most and (request.sequence_length or 0) > most:
        raise InputError(f"This model takes at most {most} tokens at a time. Lower --sequence-length.")
    limit = request.sequence_length or min(most or LONGEST_DEFAULT_LENGTH, LONGEST_DEFAULT_LENGTH)
    notes = Notes(skips_bad_records=request.bad_records == "skip")
    tokens = _tokenize(request.data, request, source, scratch / "data", notes, limit)
    eval_tokens = None
    if request.eval_data:
        eval_tokens = _tokenize(request.eval_data, request, source, scratch / "eval", notes, limit)
        trained, evaluated = (find_files(paths, request.out, Notes()) for paths in (request.data, request.eval_data))
        for path in sorted({*map(Path.resolve, trained)} & {*map(Path.resolve, evaluated)}):
            notes.add("Not held out, being in --data too", str(path))

    both = [each for each in (tokens, eval_tokens) if each]
    needed = -(-max(each.longest_whole for each in both) // LENGTH_STEP) * LENGTH_STEP
    length = request.sequence_length or max(needed, DEFAULT_SEQUENCE_LENGTH)
    length = min(length, limit, max(each.count for each in both))
    packs = is_known_to_pack(source.config) if request.packing == "auto" else request.packing == "on"
    training, held_out = write_rows(tokens, length, packs=packs, holdout=request.holdout, seed=request.seed)
    if eval_tokens:
        held_out, _ = write_rows(eval_tokens, length, packs=packs)
    if not training.count:
        raise InputError(f"--holdout {request.holdout} leaves nothing to train on. Lower it, or give more data.")
    return Dataset(training, held_out if held_out.count else None, tokens, eval_tokens, notes)


def _tokenize(
    paths: Sequence[Path], request: Request, source: ModelSource, to: Path, notes: Notes, limit: int
) -> Tokens:
    examples, name = read_examples(paths, request, notes), ", ".join(map(str, paths[:3]))
    try:
        tokens = write_tokens(examples, source.tokenizer, to, notes, limit=limit, too_long=request.too_long)
    except OSError as error:
        raise InputError(
            f"Cannot write tokens in {to.parent}: {error.strerror}. Set TMPDIR to a larger disk."
        ) from None
    if not tokens.example_count:
        raise InputError(f"{name} is empty, or all of it was skipped. Give other data. {'. '.join(notes.lines())}.")
    if tokens.count <= tokens.example_count:
        raise InputError(f"{name} is too short to predict one token from another. Give more text.")
    if tokens.largest >= source.vocabulary_size:
        raise InputError(
            f"The tokenizer gives token {tokens.largest}, but the model has only {source.vocabulary_size}. "
            "Save the model with its own tokenizer."
        )
    return tokens
