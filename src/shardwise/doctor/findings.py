"""What a check finds."""

from dataclasses import dataclass
from enum import Enum


class Level(Enum):
    OK = "ok"
    NOTE = "note"  # training works, but something is slower or missing
    PROBLEM = "PROBLEM"


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.level.value:8}{self.topic:16}{self.text}" + f"\n{'':24}Fix: {self.fix}" * bool(self.fix)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
