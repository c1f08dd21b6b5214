"""Which of a record's columns to train on."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardwise.errors import InputError
from shardwise.finetune.data.notes import BadRecord, quoted
from shardwise.finetune.request import Request

USUAL_NAMES = {
    "text": ("text", "content", "body", "document"),
    "prompt": ("prompt", "instruction", "input", "question", "query", "context"),
    "completion": ("completion", "response", "output", "answer", "reply"),
    "messages": ("messages", "conversations", "conversation"),
}
FORMS = {"text": ("text",), "pairs": ("prompt", "completion"), "chat": ("messages",)}
FLAGS = "--text-column, with --prompt-column and --completion-column, or with --messages-column"
_TOOLS = "tools"


def folded(name: str) -> str:
    """So that "Long Answer" is "long_answer"."""
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\ufeff").casefold())


@dataclass(frozen=True)
class Columns:
    form: str
    by_role: dict[str, tuple[str, ...]]  # as the file spells them

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.by_role.values() for name in names))


class Chooser:
    """Goes by the flags if there are any, and otherwise by the usual names."""

    def __init__(self, request: Request) -> None:
        asked = {
            "text": [request.text_column],
            "prompt": request.prompt_column,
            "completion": [request.completion_column],
            "messages": [request.messages_column],
        }
        self._asked = {role: kept for role, names in asked.items() if (kept := tuple(filter(None, names)))}
        self._forms = [form for form, roles in FORMS.items() if self._asked.keys() & roles] or list(FORMS)
        if self._asked and len(self._forms) > 1:
            raise InputError(f"The data has one form. Name its columns with only one of these: {FLAGS}.")
        roles = (role for form in self._forms for role in FORMS[form])
        self._wanted = {folded(name) for role in roles for name in self._asked.get(role, USUAL_NAMES[role])}

    @property
    def is_told(self) -> bool:
        return bool(self._asked)

    def count_known(self, names: Iterable[str]) -> int:
        return len(self._wanted.intersection(map(folded, names)))

    def choose(self, names: Sequence[str]) -> Columns:
        """Raises `BadRecord` unless exactly one choice fits."""
        found = {role: self._candidates(role, names) for form in self._forms for role in FORMS[form]}
        forms = [form for form in self._forms if all(found[role] for role in FORMS[form])]
        if not forms:
            raise BadRecord(
                f"the columns are {quoted(name for name in names if name.strip()) or 'missing'}. "
                f"Name those to train on with {FLAGS}"
            )
        if len(forms) > 1:
            rivals = quoted(name for form in forms for role in FORMS[form] for name in found[role])
            raise BadRecord(f"the columns {rivals} could be read as {' or as '.join(forms)}. Choose with {FLAGS}")
        by_role = {role: found[role] for role in FORMS[forms[0]]}
        for role, candidates in by_role.items():
            if len(candidates) > 1 and role not in self._asked:
                joins = ", which joins several" * (role == "prompt")
                if sorted(map(folded, candidates)) != ["input", "instruction"]:
                    raise BadRecord(
                        f"the {role} could be any of {quoted(candidates)}. Choose with --{role}-column{joins}"
                    )
                by_role[role] = tuple(sorted(candidates, key=folded, reverse=True))  # the instruction comes first
        if forms[0] == "chat":
            by_role[_TOOLS] = tuple(name for name in names if folded(name) == _TOOLS)[:1]
        return Columns(forms[0], by_role)

    def _candidates(self, role: str, names: Sequence[str]) -> tuple[str, ...]:
        if role in self._asked:
            return tuple(_named(asked, role, names) for asked in self._asked[role])
        taken = {folded(name) for asked in self._asked.values() for name in asked}
        return tuple(name for name in names if folded(name) in USUAL_NAMES[role] and folded(name) not in taken)


def _named(asked: str, role: str, names: Sequence[str]) -> str:
    matches = [name for name in names if name == asked] or [name for name in names if folded(name) == folded(asked)]
    if not matches:
        raise BadRecord(f"--{role}-column is {asked!r}, but the columns are {quoted(names)}. Name one of those")
    if len(matches) > 1:
        raise BadRecord(f"{len(matches)} columns are named {asked!r}. Rename all but one")
    return matches[0]
