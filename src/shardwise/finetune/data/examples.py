"""What records and text files say: texts, pairs and conversations, checked but not yet tokenized."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from shardwise.errors import InputError
from shardwise.finetune.data.columns import Chooser
from shardwise.finetune.data.files import NOT_TEXT, find_files, holds_records, read_pieces
from shardwise.finetune.data.notes import BadRecord, Notes, quoted
from shardwise.finetune.data.records import Record, parse_json, read_records
from shardwise.finetune.request import Request

MOST_MESSAGES = 1000
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}
_MESSAGE_KEYS = {"from": "role", "value": "content"}


@dataclass(frozen=True)
class Text:
    place: str
    pieces: Iterable[str]
    is_alone: bool = False  # the one text file of the data, which needs no marks around it


@dataclass(frozen=True)
class Pair:
    place: str
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    place: str
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


Example = Text | Pair | Chat


def read_examples(paths: Sequence[Path], request: Request, notes: Notes) -> Iterator[Example]:
    """With no paths, Python's help topics."""
    files = find_files(paths, request.out, notes)
    if Chooser(request).is_told and not any(map(holds_records, files)):
        raise InputError("A column is named, but the data is plain text. Records need a name such as .csv or .jsonl.")
    if not files:
        yield Text("Python's help topics", topics.values(), is_alone=True)
    for path in files:
        examples = (
            _records_in(path, request, notes) if holds_records(path) else _text_in(path, request, len(files) == 1)
        )
        if (first := next(examples, None)) is None:
            notes.add("Nothing to learn in", str(path))
        else:
            yield first
            yield from examples


def _text_in(path: Path, request: Request, is_alone: bool) -> Iterator[Example]:
    if any(map(str.strip, read_pieces(path, request.encoding))):
        yield Text(str(path), read_pieces(path, request.encoding), is_alone)


def _records_in(path: Path, request: Request, notes: Notes) -> Iterator[Example]:
    for record in read_records(path, request, notes):
        try:
            yield _example_of(record)
        except BadRecord as problem:
            notes.bad_record(record.place, problem)


def texts_in(examples: Iterable[Example]) -> Iterator[str]:
    for example in examples:
        if isinstance(example, Text):
            yield from example.pieces
        elif isinstance(example, Pair):
            yield from (example.prompt, example.completion)
        else:
            yield from (message["content"] for message in example.messages)


def _example_of(record: Record) -> Example:
    place, values = record.place, record.values
    if record.form == "text":
        return Text(place, [_joined(values["text"])])
    if record.form == "chat":
        (messages,), tools = values["messages"].values(), next(iter(values["tools"].values()), None)
        return Chat(place, _messages(messages), _listed(tools, "the tools") if tools else None)
    prompts, (completion,) = list(values["prompt"].values()), values["completion"].values()
    if len(prompts) == 1 and isinstance(prompts[0], list) and isinstance(completion, list):
        context = [{**message, "weight": 0} for message in _messages(prompts[0])]
        return Chat(place, context + _messages(completion))
    return Pair(place, _joined(values["prompt"]), _joined(values["completion"]))


def _joined(cells: dict[str, Any]) -> str:
    if not (texts := [text for name, value in cells.items() if (text := _text(value, repr(name))).strip()]):
        raise BadRecord(f"{quoted(cells)} is empty")
    return "\n\n".join(texts)


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | None) or value != value:
        kind = "NaN" if isinstance(value, float) else f"a {type(value).__name__}"
        raise BadRecord(f"{what} is {kind}, not text")
    text = "" if value is None else str(value)
    if NOT_TEXT.search(text):
        raise BadRecord(f"{what} has a NUL or half of a surrogate pair, which is not text")
    return text


def _listed(value: Any, what: str) -> list[Any]:
    """In a table, a list is a cell of JSON."""
    value = parse_json(value) if isinstance(value, str) and value.strip() else value
    if not isinstance(value, list) or not value:
        raise BadRecord(f"{what} are empty or not a list")
    return value


def _messages(value: Any) -> list[dict[str, Any]]:
    if len(listed := _listed(value, "the messages")) > MOST_MESSAGES:
        raise BadRecord(f"it has over {MOST_MESSAGES} messages")
    return [_message(each, f"message {number}") for number, each in enumerate(listed, 1)]


def _message(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRecord(f'{what} is not an object, such as {{"role": "user", "content": "..."}}')
    # Parquet gives every message every key.
    keys = ((key.strip().lower(), item) for key, item in value.items() if item is not None)
    message = {_MESSAGE_KEYS.get(key, key): item for key, item in keys}
    if (role := ROLES.get(_text(message.get("role"), f"the role of {what}").strip().lower())) is None:
        raise BadRecord(f"{what} has the role {message.get('role')!r:.40}, not system, user, assistant or tool")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise BadRecord(f"{what} has a part that is not text")
        content = "".join(_text(part.get("text"), what) for part in content)
    content = _text(content, what)
    if not content.strip() and role in ("user", "assistant") and not message.get("tool_calls"):
        raise BadRecord(f"{what} is empty")
    return {**message, "role": role, "content": content}
