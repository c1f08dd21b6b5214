"""What the user asked for, and the checks that need no heavy import."""

import os
from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import InputError

DEFAULT_BATCH_SIZE = 8
DEFAULT_SEQUENCE_LENGTH = 128
SAVE_EVERY, KEEP = 500, 2
SETTINGS_FILE, METRICS_FILE, MODEL_FOLDER, CHECKPOINTS_FOLDER = "settings.json", "metrics.jsonl", "model", "checkpoints"
STRUCTURED_SUFFIXES = (".csv", ".json", ".jsonl", ".ndjson", ".parquet", ".tsv", ".xlsx")


@dataclass(frozen=True, kw_only=True)
class Request:
    """None asks for the default."""

    out: Path
    model: str | None = None
    data: Path | None = None
    ranks: int | None = None
    tensor_parallel: int = 1
    steps: int | None = None
    batch_size: int | None = None
    sequence_length: int | None = None
    learning_rate: float | None = None
    precision: str | None = None
    device: str | None = None
    compile: str = "auto"
    seed: int = 0
    save_every: int | None = None
    keep: int = KEEP

    def check_paths(self) -> None:
        if self.data is not None:
            _check_data(self.data)
        for name in (METRICS_FILE, MODEL_FOLDER, CHECKPOINTS_FOLDER):
            if os.path.lexists(self.out / name) and not (self.out / SETTINGS_FILE).exists():
                raise InputError(f"{self.out / name} would be overwritten. Choose another --out, or remove it.")
        existing = next(folder for folder in (self.out, *self.out.absolute().parents) if os.path.lexists(folder))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"{existing} is not a folder that you can write to. Choose another --out.")


def _check_data(path: Path) -> None:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give --data the path of a text file.")
    if path.suffix.lower() in STRUCTURED_SUFFIXES:
        raise InputError(
            f"{path} holds records, but --data takes plain text. Save the text to train on as a .txt file."
        )
    if not path.stat().st_size:
        raise InputError(f"{path} is empty. Give --data a file with some text.")
