"""What a pool and its ranks send each other."""

import pickle
import time
import traceback
from dataclasses import dataclass
from typing import NoReturn

import cloudpickle

from shardwise.errors import RankError, ShardwiseError


@dataclass(frozen=True)
class Greeting:
    rank: int
    size: int
    device: str
    store_path: str
    parent_pid: int
    argv: list[str]
    libraries: tuple[str, ...]


class RankTraceback(Exception):
    """Where a rank's error was raised; shown as its cause."""


@dataclass(frozen=True)
class Failure:
    rank: int
    time: float
    is_consequence: bool  # of another rank's failure
    pickled_error: bytes
    trace: str | None

    @classmethod
    def of_error(cls, rank: int, error: BaseException) -> "Failure":
        raised_at, trace = time.time(), "".join(traceback.format_exception(error))
        try:
            pickled = cloudpickle.dumps(error)
            pickle.loads(pickled)
        except Exception:
            pickled = pickle.dumps(ShardwiseError(f"{type(error).__name__}: {error}"))
        return cls(rank, raised_at, isinstance(error, RankError), pickled, trace)

    @classmethod
    def of_death(cls, rank: int, error: RankError) -> "Failure":
        return cls(rank, 0.0, False, pickle.dumps(error), None)  # a death precedes the errors that it causes

    def reraise(self) -> NoReturn:
        cause = RankTraceback(f"on rank {self.rank}:\n\n{self.trace}") if self.trace else None
        raise pickle.loads(self.pickled_error) from cause
