"""CSV and TSV files, as spreadsheets and people save them."""

import contextlib
import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from shardwise.errors import InputError
from shardwise.finetune.data.columns import Chooser
from shardwise.finetune.data.files import LONGEST_RECORD, read_lines
from shardwise.finetune.data.notes import Notes
from shardwise.finetune.request import Request

SEPARATORS = (",", "\t", ";", "|")
HEADER_LINES = 50  # within which the header must be
SAMPLE_LINES = 10  # below it, which tell separators apart where it has one name


@dataclass(frozen=True)
class Table:
    path: Path
    request: Request
    header: list[str]
    header_line: int
    dialect: dict[str, Any]

    def rows(self, notes: Notes) -> Iterator[tuple[str, dict[str, str]]]:
        """Those that are not empty, each with its place."""
        lines = read_lines(self.path, self.request.encoding)
        for number, line in enumerate(islice(lines, self.header_line - 1), 1):
            if re.search(r"\w", line) and not re.fullmatch(r'"?sep=."?\s*', line):
                notes.add("Not read, being above the header", f"{self.path} line {number}")
        reader, width = csv.reader(lines, strict=True, **self.dialect), len(self.header)
        named = max(index for index, name in enumerate(self.header, 1) if name.strip())
        next(lines)  # the header
        while True:
            place = f"{self.path} line {self.header_line + reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:  # where the next row begins is unknown, so this cannot be skipped
                raise InputError(
                    f"{place} has a quote that is not closed or not doubled ({error}). "
                    "Mend it, or pass --no-quotes if quotes are ordinary characters in this file."
                ) from None
            if _filled(cells[named:]):
                notes.bad_record(
                    place, f"it has {len(cells)} cells under {named} names; quote any that hold a separator"
                )
            elif _bare(cells[:named]) == _bare(self.header[:named]):
                notes.add("Not read, being the header again", place)
            elif _filled(cells):
                yield place, dict(zip(self.header, cells + [""] * width, strict=False))


def open_table(path: Path, request: Request, chooser: Chooser) -> Table | None:
    """The header is the row with the most names that we look for, under any separator. None if the file is blank."""
    csv.field_size_limit(LONGEST_RECORD)
    with contextlib.closing(read_lines(path, request.encoding)) as lines:  # type: ignore[type-var]
        top = list(islice(lines, HEADER_LINES))
        if not _filled(top) and not any(map(str.strip, lines)):
            return None
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    quoting = csv.QUOTE_MINIMAL if request.quotes else csv.QUOTE_NONE
    candidates = []
    for separator in [request.separator] if request.separator else SEPARATORS:
        dialect: dict[str, Any] = {"delimiter": separator, "quoting": quoting}
        widest_above = 0
        for index, line in enumerate(top):
            # A header typed as "a, b" shows that such spaces are not part of the text.
            is_spaced = line.count(separator) == line.count(f"{separator} ") > 0
            spaced = {**dialect, "skipinitialspace": is_spaced}
            header, *below = csv.reader([line, *top[index + 1 :][:SAMPLE_LINES]], **spaced)
            too_wide = sum(_filled(row[len(header) :]) > 0 for row in below)
            known, filled = chooser.count_known(header), _filled(header)
            if known == 1 and not chooser.is_told and widest_above >= max(filled, 2):
                known = 0  # more likely a row of data, with a cell that happens to be a usual name
            merit = (known, filled if known else min(filled, 2), -index, -too_wide, separator == usual)
            candidates.append((merit, Table(path, request, header, index + 1, spaced)))
            widest_above = max(widest_above, filled)
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _bare(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff") for cell in cells]
