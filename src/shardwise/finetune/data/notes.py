"""What the user must be told about their data, since nothing is left out silently."""

import sys
from collections import Counter
from collections.abc import Iterable
from itertools import islice

from shardwise.errors import InputError

MOST_CASES, MOST_NAMES = 3, 12


class BadRecord(Exception):
    """The message completes "FILE line N: ..."."""


class Notes:
    def __init__(self, skips_bad_records: bool = False) -> None:
        self._skips_bad_records = skips_bad_records
        self._counts: Counter[str] = Counter()
        self._cases: dict[str, list[str]] = {}

    def add(self, topic: str, case: str) -> None:
        """Every case is counted, and the first few of each topic are kept."""
        self._counts[topic] += 1
        if len(cases := self._cases.setdefault(topic, [])) < MOST_CASES:
            cases.append(case)

    def bad_record(self, place: str, problem: object) -> None:
        if not self._skips_bad_records:
            raise InputError(f"{place}: {problem}. Mend it, or pass --bad-records skip.")
        self.add("Skipped as bad", f"{place}: {problem}")

    def lines(self) -> list[str]:
        def line(topic: str, cases: list[str]) -> str:
            more = self._counts[topic] - len(cases)
            return printable(f"{topic}: {'; '.join(cases)}" + f"; and {more:,} more" * bool(more))

        return [line(topic, cases) for topic, cases in self._cases.items()]

    def show(self) -> None:
        for line in self.lines():
            print(line, file=sys.stderr)


def quoted(names: Iterable[str]) -> str:
    first = list(islice(names, MOST_NAMES + 1))
    return ", ".join(repr(name[:40]) for name in first[:MOST_NAMES]) + " and more" * (len(first) > MOST_NAMES)


def printable(text: str) -> str:
    """On one line, and unable to send control codes to a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
