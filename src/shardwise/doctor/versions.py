"""The installed packages, read from their metadata, so that a broken one need not be imported."""

import platform
import re
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from shardwise import __version__
from shardwise.doctor.findings import Finding, Level


class Need(NamedTuple):
    name: str
    least: str
    below: str | None = None
    purpose: str | None = None  # None if nothing works without it

    @property
    def requirement(self) -> str:
        return f"{self.name}>={self.least}" + f",<{self.below}" * bool(self.below)


NEEDS = (
    Need("torch", "2.11", "2.17"),
    Need("transformers", "5.17", "6", "finetune and Hugging Face models"),
    Need("peft", "0.22", None, "LoRA"),
    Need("pyarrow", "15", None, "Parquet files"),
    Need("tensorboard", "2.16", None, "finetune --tensorboard"),
    Need("accelerate", "1.12", "2", "the Accelerate and Trainer integrations"),
    Need("lightning", "2.6", "3", "the Lightning integration"),
)


def check_versions() -> Iterator[Finding]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Finding(Level.OK, "shardwise", f"{__version__} on {system}")
    yield from map(_check, NEEDS)


def _check(need: Need) -> Finding:
    fix, level = f"pip install '{need.requirement}'", Level.NOTE if need.purpose else Level.PROBLEM
    purpose = f"; it is only for {need.purpose}" * bool(need.purpose)
    try:
        found = metadata.version(need.name)
    except metadata.PackageNotFoundError:
        return Finding(level, need.name, f"not installed{purpose}", fix)
    if _numbers(found) < _numbers(need.least) or (need.below and _numbers(found) >= _numbers(need.below)):
        return Finding(level, need.name, f"{found} is not a supported version{purpose}", fix)
    return Finding(Level.OK, need.name, found)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]
