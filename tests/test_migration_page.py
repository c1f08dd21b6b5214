"""The migration page against PyTorch's names and signatures, and ours."""

import inspect
import pkgutil
import re
from enum import Enum
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the page describes torch 2.13")

PAGE = (Path(__file__).parent.parent / "docs/migration.md").read_text()
SECTIONS = re.findall(r"^## `(\S+)` becomes `(\S+)`\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL)


def rows_of(text):
    for names, status, note in re.findall(r"^\| (`.+?`) \| (\w+) \|(.*)\|$", text, re.MULTILINE):
        yield from ((name, status, note.strip()) for name in re.findall(r"`(\w+)`", names))


def public_names(holder):
    if inspect.isclass(holder):
        return {name for name in vars(holder) if not name.startswith("_")}
    return set(getattr(holder, "__all__", ()))


def arguments_of(thing):
    """Each argument's kind and default, in order; for an enum, its members."""
    if inspect.isclass(thing) and issubclass(thing, Enum):
        return {member.name: member.value for member in thing}
    parameters = inspect.signature(thing.fget if isinstance(thing, property) else thing).parameters
    return {name: (parameter.kind, repr(parameter.default)) for name, parameter in parameters.items()}


def test_every_section_is_read():
    assert len(SECTIONS) == PAGE.count("\n## ") > 0


@pytest.mark.parametrize(("source", "target", "text"), SECTIONS, ids=[section[0] for section in SECTIONS])
def test_the_page_matches_the_code(source, target, text):
    theirs, ours, rows = pkgutil.resolve_name(source), pkgutil.resolve_name(target), list(rows_of(text))
    assert rows and public_names(theirs) <= {name for name, _, _ in rows}
    for name, status, note in rows:
        assert status in ("same", "different", "refused") and hasattr(theirs, name), name
        assert hasattr(ours, name) == (status != "refused") and bool(note) == (status != "same"), name
        if status == "refused" or name in ("FSDPModule", "UnshardHandle"):
            continue
        wanted, found = arguments_of(getattr(theirs, name)), arguments_of(getattr(ours, name))
        if status == "different":  # the note must name each argument that only one side has
            named = {argument for argument in wanted.keys() ^ found.keys() if f"`{argument}`" in note}
            if "kwargs" in wanted:
                named |= wanted.keys() ^ found.keys()
            wanted, found = (
                {key: value for key, value in each.items() if key not in named} for each in (wanted, found)
            )
        assert list(found.items()) == list(wanted.items()), name
