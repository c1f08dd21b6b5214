"""Ctrl-C and SIGTERM, which end a run at the end of a step, whichever of its processes gets them."""

import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class StopRequest:
    """Kept as files in a folder that the command shares with the ranks that it starts."""

    folder: Path

    @contextmanager
    def listening(self) -> Iterator[None]:
        """For the command. Before training begins, and at a second Ctrl-C, it stops at once."""
        with _handling(SIGNALS, self._hear):
            yield

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """For a rank, while it has something to lose. Schedulers send SIGTERM to every process."""
        with _handling([signal.SIGTERM], self._hear):
            (self.folder / "training").touch()
            yield

    def votes(self) -> list[float]:
        return [float((self.folder / each.name).exists()) for each in SIGNALS]

    def chosen(self, summed_votes: Sequence[float]) -> int:
        return next((each.value for each, votes in zip(SIGNALS, summed_votes, strict=True) if votes), 0)

    def _hear(self, number: int, _: Any) -> None:
        mark = self.folder / signal.Signals(number).name
        if not (self.folder / "training").exists() or (number == signal.SIGINT and mark.exists()):
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        mark.touch()
        if number == signal.SIGINT:
            print("\nStopping after this step. Press Ctrl-C again to stop at once.", file=sys.stderr)


@contextmanager
def _handling(signals: Sequence[int], handler: Any) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # no other thread may handle signals
    before = {number: signal.signal(number, handler) for number in signals if is_main}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)
