"""Finding the data's files, and reading them as text."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from shardwise.errors import InputError
from shardwise.finetune.data.notes import Notes

PIECE_CHARACTERS = 1 << 16
LONGEST_RECORD = 1 << 24  # in characters
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
JSON_SUFFIXES, TABLE_SUFFIXES, PARQUET_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet",)
RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, *PARQUET_SUFFIXES)
_FIXES_BY_SUFFIX = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save the sheet as CSV"),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip", ".tar"), "Unpack it"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt", ".rtf"), "Save it as plain text"),
}
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # bytes that could not be decoded become surrogates


def holds_records(path: Path) -> bool:
    return path.suffix.lower() in RECORD_SUFFIXES


def find_files(paths: Sequence[Path], out: Path, notes: Notes) -> list[Path]:
    files = [file for path in paths for file in (_files_in(path, out, notes) if path.is_dir() else [path])]
    for file in files:
        if fix := _FIXES_BY_SUFFIX.get(file.suffix.lower()):
            raise InputError(f"{file} is not text, JSONL, JSON, CSV, TSV or Parquet. {fix}.")
    return files


def _files_in(folder: Path, out: Path, notes: Notes) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    files, passed = [], {out.resolve(), folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        passed.add(Path(parent).resolve())  # so that links cannot lead in a circle
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in passed)
        for path in (Path(parent, name) for name in sorted(names) if name[0] != "."):
            if path.suffix.lower() in (*TEXT_SUFFIXES, *RECORD_SUFFIXES) and path.is_file():
                files.append(path)
            else:
                notes.add("Not read, being of no known kind", str(path))
    if not files:
        raise InputError(
            f"{folder} has no file that ends in {', '.join((*TEXT_SUFFIXES, *RECORD_SUFFIXES))}. "
            "To read other files as text, name them all after --data."
        )
    if len(kinds := {holds_records(path): path for path in files}) > 1:
        raise InputError(
            f"{folder} holds both records, such as {kinds[True]}, and text, such as {kinds[False]}. "
            f"Name the files to use, as in --data {folder}/*{kinds[True].suffix}."
        )
    return files


@contextmanager
def opened(path: Path, encoding: str) -> Iterator[TextIO]:
    """Line ends become "\\n". Undecodable bytes pass, so that `check_text` can give their line."""
    try:
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        with path.open(encoding="utf-8-sig" if is_utf8 else encoding, errors="surrogateescape") as file:
            yield file
    except UnicodeError:
        raise _not_text(str(path), encoding) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def read_pieces(path: Path, encoding: str) -> Iterator[str]:
    """A text in pieces that end at line ends where they can."""
    with opened(path, encoding) as file:
        line = 1
        while piece := file.read(PIECE_CHARACTERS) + file.readline(PIECE_CHARACTERS):
            yield check_text(piece, path, line, encoding)
            line += piece.count("\n")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with opened(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_RECORD + 1), ""), 1):
            if len(line) > LONGEST_RECORD:
                raise InputError(f"{path} line {number} has over {LONGEST_RECORD:,} characters. Split that record.")
            yield check_text(line, path, number, encoding)


def check_text(text: str, path: Path, first_line: int, encoding: str) -> str:
    if found := NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise _not_text(f"{path} line {line}" + " has a NUL, so it" * (found[0] == "\0"), encoding)
    return text


def _not_text(place: str, encoding: str) -> InputError:
    return InputError(
        f"{place} is not {encoding.upper()} text. Save the file as UTF-8, or name its encoding, "
        "as in --encoding cp1252 or --encoding utf-16."
    )
