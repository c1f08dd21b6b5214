"""A thread in each rank that says which rank has ended, or is holding the others up and where."""

import atexit
import contextlib
import logging
import math
import os
import sys
import sysconfig
import threading
import time
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise import _torch
from shardwise.channel.grapevine import Grapevine
from shardwise.errors import RankError, ShardwiseError, name_ranks
from shardwise.mesh import job_table

STALL_REPORT_SECONDS, ANSWER_SECONDS = 30.0, 2.0
STUCK_SECONDS = 2.5  # on the GPU after a rank has died, where no error can reach the waiting thread
TICK_SECONDS = 0.25
FINISHED, DIED = "has finished", "ended"
BLAME = "Its own output says why; if there is none, the system may have killed it for lack of memory."
WAITS = "waits too"
ADVICE = "Every rank must enter each forward, generate and backward of a sharded model."
_MAY_BLOCK_IN_NCCL = ("torch.distributed", "shardwise._torch")
_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))

logger = logging.getLogger("shardwise")


@dataclass(eq=False)
class Wait:
    doing: object
    most_seconds: float
    absent: Sequence[int] = ()  # if known
    since: float = field(default_factory=time.monotonic)
    is_reported: bool = False


def job_watch() -> "Watch":
    """Starts it if need be, without waiting for any other rank."""
    table = job_table()
    watch = table.get("watch") or table.setdefault("watch", Watch())
    if watch.gpu is None and torch.cuda.is_initialized():
        watch.gpu = torch.cuda.default_stream()
    return watch


class Watch:
    def __init__(self) -> None:
        self._rank, self._size, self._thread = dist.get_rank(), dist.get_world_size(), threading.get_ident()
        self.gpu: torch.cuda.Stream | None = None
        self._waits: set[Wait] = set()
        self._endings: dict[int, str] = {}  # in the order heard, so a cause comes before what it brought down
        self._places: dict[int, str] = {}
        self._asked_at, self._is_loss_told = -math.inf, False
        self._last_moved: tuple[object, float] = None, math.inf
        self._vine: Grapevine | None = None
        if self._size > 1 and any(name in dist.get_backend_config() for name in ("gloo", "nccl")):
            with _only_logged():
                self._vine = Grapevine(_torch.own_store(), self._rank, self._size, self._hear, self._lose)
                job = weakref.ref(dist.group.WORLD)
                self._server = threading.Thread(target=self._serve, args=(job,), name="shardwise-watch", daemon=True)
                self._server.start()
                atexit.register(self._leave)
                os.register_at_fork(after_in_child=self._close)  # or a data loader's worker would hide our end

    @contextlib.contextmanager
    def waiting(self, doing: object, timeout: timedelta = timedelta.max) -> Iterator[Wait]:
        """Around a wait for other ranks. If it is long it is reported, and if a peer is lost the error names it."""
        self._waits.add(wait := Wait(doing, timeout.total_seconds()))
        try:
            yield wait
        except ShardwiseError:
            raise
        except RuntimeError as error:  # the backend's, which may come a moment before the news
            deadline = time.monotonic() + 4 * TICK_SECONDS
            while self._vine is not None and not self._endings and time.monotonic() < deadline:
                time.sleep(0.02)
            if self._endings:
                raise self.loss(doing) from error
            raise
        finally:
            self._waits.discard(wait)

    def check(self, wait: Wait) -> None:
        """Raise if there is no point in waiting on."""
        if self._first_failure() is not None and time.monotonic() - wait.since > 4 * TICK_SECONDS:
            raise self.loss(wait.doing)
        if time.monotonic() - wait.since > wait.most_seconds:
            raise RankError(f"{self.report(wait)} If a rank is only slow, raise the process group's timeout.")

    def loss(self, doing: object, rank: int | None = None) -> RankError:
        """For a wait that `rank`, or whichever was the first to fail, has cut short."""
        rank = next(found for found in (self._first_failure(), rank, *self._endings) if found is not None)
        how, self._is_loss_told = self._endings.get(rank, DIED), True
        fix = f"{ADVICE} If they have different numbers of batches, use shardwise.join." if how == FINISHED else BLAME
        return RankError(f"Rank {rank} {how} while rank {self._rank} was {doing}. {fix}")

    def report(self, wait: Wait) -> str:
        ranks_by_place = defaultdict(list)
        for rank in set(range(self._size)) - {self._rank}:
            ranks_by_place[self._endings.get(rank) or self._places.get(rank, "did not answer")].append(rank)
        places = sorted(ranks_by_place.items(), key=lambda pair: (pair[0].startswith(WAITS), len(pair[1])))
        others = " ".join(f"{name_ranks(ranks).capitalize()} {place}." for place, ranks in places[:8])
        whom = name_ranks(wait.absent) if wait.absent else "other ranks"
        seconds = time.monotonic() - wait.since
        return f"Rank {self._rank} has waited {seconds:.0f} s for {whom} while {wait.doing}. {others} {ADVICE}"

    def _serve(self, job: weakref.ref) -> None:
        with _only_logged():
            while (vine := self._vine) is not None and job() is dist.group.WORLD is not None:
                vine.serve(TICK_SECONDS)
                self._report_stalls()
                self._follow_failure()
        self._say_goodbye()  # so that a closed connection is not taken for a death
        if vine is not None:
            vine.close()

    def _hear(self, news: list[Any]) -> None:
        match news:
            case ["ended", rank, how]:
                self._endings.setdefault(rank, how)
            case ["place", rank, place]:
                self._places[rank] = place
            case ["where"] if time.monotonic() - self._asked_at > 2 * ANSWER_SECONDS:
                self._asked_at, self._places = time.monotonic(), {}
                waits = (f"{WAITS}, while {wait.doing}" for wait in list(self._waits))
                self._spread(["place", self._rank, next(waits, f"is at {self._place()}")])

    def _lose(self, rank: int) -> None:
        if rank not in self._endings:
            self._spread(news := ["ended", rank, DIED])
            self._hear(news)

    def _spread(self, news: list[Any]) -> None:
        if (vine := self._vine) is not None:
            vine.spread(news)

    def _report_stalls(self) -> None:
        now = time.monotonic()
        for wait in list(self._waits):
            if wait.is_reported or now - wait.since < STALL_REPORT_SECONDS:
                continue
            if now - self._asked_at > 2 * ANSWER_SECONDS:
                self._spread(["where"])
                self._hear(["where"])
            elif now - self._asked_at > ANSWER_SECONDS or len({*self._places, *self._endings}) == self._size - 1:
                wait.is_reported = True
                logger.warning(self.report(wait))

    def _follow_failure(self) -> None:
        """A rank that gets on with work of its own is told and left alone. It raises at its next wait."""
        if self._first_failure() is None:
            return
        frame, now = sys._current_frames().get(self._thread), time.monotonic()
        if not self._is_loss_told:  # at once, since NCCL may be about to abort this process
            logger.error(self.loss(f"at {self._place()}"))
        if self.gpu is None or frame is None:
            return
        is_blocked = not self.gpu.query() or frame.f_globals.get("__name__", "").startswith(_MAY_BLOCK_IN_NCCL)
        if (position := (frame.f_code, frame.f_lasti)) != self._last_moved[0] or not is_blocked:
            self._last_moved = position, now
        elif now - self._last_moved[1] > STUCK_SECONDS:
            logger.error("Rank %d ends too, since its GPU would wait for ever.", self._rank)
            os._exit(1)

    def _first_failure(self) -> int | None:
        return next((rank for rank, how in list(self._endings.items()) if how != FINISHED), None)

    def _place(self) -> str:
        """The innermost line of the user's own code."""
        frame = sys._current_frames().get(self._thread)
        stack = [(f.f_code, line) for f, line in traceback.walk_stack(frame)] if frame else []
        own = (entry for entry in stack if not entry[0].co_filename.startswith(_LIBRARIES))
        code, line = next(own, stack[0] if stack else (None, 0))
        return f"{code.co_filename}:{line} in {code.co_name}" if code else "an unknown place"

    def _leave(self) -> None:
        error, vine = getattr(sys, "last_value", None), self._vine
        is_backends = isinstance(error, RuntimeError) and not isinstance(error, ShardwiseError)
        if vine is not None and is_backends and not self._is_loss_told and self._first_failure() is not None:
            logger.error(self.loss("running"))
        self._say_goodbye()
        if vine is not None and vine.store is not None:  # Python aborts if it ends during a call of the store
            self._server.join(8 * TICK_SECONDS)

    def _say_goodbye(self) -> None:
        error = getattr(sys, "last_value", None)  # set by an exception that nothing caught
        how = FINISHED if error is None else f"ended with {type(error).__name__}({str(error)[:200]!r})"
        self._spread(["ended", self._rank, how])
        self._vine = None

    def _close(self) -> None:
        vine, self._vine = self._vine, None
        if vine is not None:
            vine.close()


@contextlib.contextmanager
def _only_logged() -> Iterator[None]:
    """Training needs none of this."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        logger.info("Stalled and dead ranks may go unnamed, because of %r.", error)
