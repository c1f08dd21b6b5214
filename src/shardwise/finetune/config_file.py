"""Settings in a TOML file, whose keys are the flags. Its paths start from its own folder."""

import dataclasses
import difflib
import json
import os
import tomllib
from pathlib import Path
from typing import Any

from shardwise.errors import InputError
from shardwise.finetune.data.files import read_pieces
from shardwise.finetune.request import NO_TEMPLATE, Request

LARGEST_FILE = 1 << 20
_KEYS = [field.name.replace("_", "-") for field in dataclasses.fields(Request)]
_SWITCHES = ("quotes", "lora", "tensorboard")
_LISTS = ("data", "eval-data", "prompt-column", "lora-targets")


def as_flags(path: Path) -> list[str]:
    """So that the file is checked by the same parser as a command line."""
    if path.is_file() and path.stat().st_size > LARGEST_FILE:
        raise InputError(f"{path} has over {LARGEST_FILE:,} bytes. Give --config a file of settings.")
    try:
        table = tomllib.loads("".join(read_pieces(path, "utf-8")))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    flags = []
    for name, value in table.items():
        if (key := name.replace("_", "-")) not in _KEYS or isinstance(value, dict):
            close = [each for each in difflib.get_close_matches(key.lower(), _KEYS, 1) if each != key]
            fix = f"Did you mean {close[0]!r}?" if close else "Its keys are the flags, with no [tables]."
            raise InputError(f"{path} has the unknown setting {name!r}. {fix}")
        if name != key and key in table:
            raise InputError(f"{path} has both {name!r} and {key!r}. Remove one.")
        if (key in _SWITCHES and not isinstance(value, bool)) or (key not in _LISTS and isinstance(value, list)):
            raise InputError(f"{path}: {name} takes {'true or false' if key in _SWITCHES else 'one value'}.")
        if key in _SWITCHES:
            flags.append(f"--{key}" if value else f"--no-{key}")
        else:
            items = value if isinstance(value, list) else [value]
            flags += [f"--{key}={_text_of(key, item, path.parent)}" for item in items]
    return flags


def as_toml(request: Request) -> str:
    """For the run's own folder, from which it resumes the run."""
    lines = []
    for key, value in zip(_KEYS, dataclasses.astuple(dataclasses.replace(request, out=Path())), strict=True):
        if value is not None and value != ():
            if key != "out" and not isinstance(value, tuple) and _is_path(key, str(value), Path()):
                value = os.path.abspath(value)
            elif isinstance(value, tuple):
                value = [os.path.abspath(item) if isinstance(item, Path) else item for item in value]
            # JSON's strings, numbers and lists are also TOML's, but for one control code.
            lines.append(f"{key} = {json.dumps(value, default=str, ensure_ascii=False)}\n".replace("\x7f", "\\u007f"))
    return "".join(lines)


def _text_of(key: str, value: Any, folder: Path) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(folder / os.path.expanduser(text)) if _is_path(key, text := str(value), folder) else text


def _is_path(key: str, text: str, folder: Path) -> bool:
    if key == "model":
        return os.path.isdir(folder / os.path.expanduser(text))
    return key in ("out", "data", "eval-data") or (key == "chat-template" and text != NO_TEMPLATE)
