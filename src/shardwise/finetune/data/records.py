"""Files of records, read one record at a time."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import InputError
from shardwise.finetune.data.columns import Chooser, Columns
from shardwise.finetune.data.files import PARQUET_SUFFIXES, TABLE_SUFFIXES, opened, read_lines, read_pieces
from shardwise.finetune.data.notes import BadRecord, Notes, quoted
from shardwise.finetune.data.tables import open_table
from shardwise.finetune.request import Request, need_package

LARGEST_JSON_LIST = 1 << 26  # in bytes; it is the one form that is read whole
DEEPEST_NESTING = 50
PARQUET_ROWS, PARQUET_BUFFER_BYTES = 64, 1 << 20
MOST_LAYOUTS = 64


@dataclass(frozen=True)
class Record:
    place: str
    form: str
    values: dict[str, dict[str, Any]]  # by role, and then by column


def read_records(path: Path, request: Request, notes: Notes) -> Iterator[Record]:
    layouts, suffix = _Layouts(path, Chooser(request), notes), path.suffix.lower()
    read = _table_rows if suffix in TABLE_SUFFIXES else _parquet_rows if suffix in PARQUET_SUFFIXES else _json_rows
    for place, columns, row in read(path, request, layouts, notes):
        values = {role: {name: row[name] for name in names} for role, names in columns.by_role.items()}
        yield Record(place, columns.form, values)


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, " * (error.lineno > 1 and error.pos < len(text)) + f"column {error.colno}"
        raise BadRecord(f"it is not JSON ({error.msg.removesuffix(' at')} at {where})") from None
    except ValueError:
        raise BadRecord("it holds a number that is too long") from None
    except RecursionError:
        raise BadRecord(f"it is nested more than {DEEPEST_NESTING} deep") from None
    level = [value]
    for _ in range(DEEPEST_NESTING + 1):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in nested for item in items]):
            return value
    raise BadRecord(f"it is nested more than {DEEPEST_NESTING} deep")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise BadRecord(f"a key is repeated among {quoted(key for key, _ in pairs)}")
    return mapping


class _Layouts:
    """The choice of columns for each set of names in a file, which in JSON may differ from record to record."""

    def __init__(self, path: Path, chooser: Chooser, notes: Notes) -> None:
        self.chooser, self._path, self._notes = chooser, path, notes
        self._known: dict[tuple[str, ...], Columns] = {}
        self._form: str | None = None

    def choose(self, place: str, names: Sequence[str]) -> Columns:
        """A failure on the first names is the whole file's, and on later ones that record's."""
        if (key := tuple(names)) in self._known:
            return self._known[key]
        try:
            columns = self.chooser.choose(names)
        except BadRecord as problem:
            if self._form is None:
                raise InputError(f"{place}: {problem}.") from None
            raise BadRecord(f"its keys, {quoted(names)}, do not fit those of the first record") from None
        self._form = self._form or columns.form
        if columns.form != self._form:
            raise BadRecord(f"it holds {columns.form}, and the first record {self._form}")
        if unused := [name for name in names if name.strip() and name not in columns.used]:
            self._notes.add("Columns not used", f"{quoted(unused)} in {self._path}")
        if len(self._known) < MOST_LAYOUTS:
            self._known[key] = columns
        return columns


Rows = Iterator[tuple[str, Columns, dict[str, Any]]]


def _table_rows(path: Path, request: Request, layouts: _Layouts, notes: Notes) -> Rows:
    if table := open_table(path, request, layouts.chooser):
        columns = layouts.choose(f"{path} line {table.header_line}", table.header)
        yield from ((place, columns, row) for place, row in table.rows(notes))


def _json_rows(path: Path, request: Request, layouts: _Layouts, notes: Notes) -> Rows:
    for place, item in _json_items(path, request.encoding, notes):
        try:
            if not isinstance(item, dict):
                raise BadRecord('it is not an object, such as {"text": "..."}')
            yield place, layouts.choose(place, list(item)), item
        except BadRecord as problem:
            notes.bad_record(place, problem)


def _json_items(path: Path, encoding: str, notes: Notes) -> Iterator[tuple[str, Any]]:
    with opened(path, encoding) as file:
        first_line = file.read(1024).lstrip().partition("\n")[0].strip()
    if first_line == "[" or (first_line.startswith("[") and path.suffix.lower() == ".json"):
        if path.stat().st_size > LARGEST_JSON_LIST:
            raise InputError(f"{path} is one list of over {LARGEST_JSON_LIST >> 20} MiB. Save it as JSONL.")
        try:
            items = parse_json("".join(read_pieces(path, encoding)))
        except BadRecord as problem:
            raise InputError(f"{path}: {problem}. Mend it.") from None
        yield from ((f"{path} record {number}", item) for number, item in enumerate(items, 1))
        return
    for number, line in enumerate(read_lines(path, encoding), 1):
        try:
            if text := line.strip().lstrip("\ufeff"):  # files that were joined each bring a byte-order mark
                yield f"{path} line {number}", parse_json(text)
        except BadRecord as problem:
            hint = "; each record must be on one line" * (text == "{")
            notes.bad_record(f"{path} line {number}", f"{problem}{hint}")


def _parquet_rows(path: Path, request: Request, layouts: _Layouts, notes: Notes) -> Rows:
    need_package("pyarrow", "Reading Parquet")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
            columns = layouts.choose(str(path), file.schema_arrow.names)
            batches = file.iter_batches(PARQUET_ROWS, columns=columns.used, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if any(value is not None for value in row.values()):
                    yield f"{path} row {number}", columns, row
                else:
                    notes.add("Not read, being empty", f"{path} row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Save or fetch it again.") from None
