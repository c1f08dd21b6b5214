"""Fewer cases for a test whose parameters have little to do with the transport."""

import os
from collections import defaultdict

MARK = "modes_in_turn: each combination of the other parameters runs in one mode, and each value in every mode"


def spare_cases(items):
    """Those that the mark leaves out. `SHARDWISE_TEST_ALL_MODES=1` keeps them."""
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        if item.get_closest_marker("modes_in_turn") and os.environ.get("SHARDWISE_TEST_ALL_MODES") != "1":
            tests[item.function][_values(item)].append(item)
    return {item for combinations in tests.values() for item in _spare(combinations.values())}


def _spare(combinations):
    covered, others = set(), []
    for turn, cases in enumerate(combinations):
        first = turn % len(cases)
        chosen, *rest = sorted(cases[first:] + cases[:first], key=lambda case: len(_pairs(case) & covered))
        covered |= _pairs(chosen)
        others += rest
    for case in others:
        if _pairs(case) <= covered:
            yield case
        covered |= _pairs(case)


def _values(case):
    return tuple((name, repr(value)) for name, value in case.callspec.params.items() if name != "mode")


def _pairs(case):
    return {(value, case.callspec.params["mode"]) for value in _values(case)}
