"""The ranks that save or load together. An error on one is raised on all."""

import atexit
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from shardwise.channel import Channel, job_channel
from shardwise.channel.base import SoloChannel
from shardwise.errors import CheckpointError
from shardwise.mesh import job_table

_alone = threading.local()


class Saving(Future):
    """A save in the background. If nobody asks for its error, the next save or load raises it, or else the exit."""

    was_asked = False

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.was_asked = super().exception(timeout), True
        return error


class Party:
    def __init__(self, channel: Channel) -> None:
        self._channel, self.rank, self.size = channel, channel.index, len(channel.ranks)
        self._saving: Saving | None = None
        self.pinned_bytes = 0  # that earlier background saves have left in PyTorch's cache
        atexit.register(self._report_at_exit)

    def attempt[Result](self, work: Callable[[], Result]) -> Result:
        """This rank's result, once every rank has one."""
        problem, cause = None, None
        try:
            result = work()
        except Exception as error:
            problem, cause = str(error) if isinstance(error, CheckpointError) else repr(error), error
        if problems := [(rank, text) for rank, text in enumerate(self.share(problem)) if text is not None]:
            raise CheckpointError(f"Rank {problems[0][0]}: " * (self.size > 1) + problems[0][1]) from cause
        return result

    def attempt_on_first(self, work: Callable[[], Any]) -> Any:
        return self.attempt(work if self.rank == 0 else lambda: None)

    def share(self, value: Any) -> list[Any]:
        return self._channel.share(value, "saving or loading")

    def in_background(self, work: Callable[[], None]) -> Saving:
        def run() -> None:
            try:
                work()
                saving.set_result(None)
            except BaseException as error:
                saving.set_exception(error)

        saving = self._saving = Saving()
        saving.set_running_or_notify_cancel()
        threading.Thread(target=run, name="shardwise-save").start()  # not a daemon, so the process waits for it
        return saving

    def finish_background(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            was_asked, error = saving.was_asked, saving.exception()
            if error is not None and not all(self.share(was_asked)):
                raise CheckpointError(f"The last background save failed. {error}") from error

    def _report_at_exit(self) -> None:
        if self._saving is not None and not self._saving.was_asked and (error := self._saving.exception()):
            traceback.print_exception(error)
            os._exit(1)  # an exception here would leave the exit status at 0


def current_party() -> Party:
    """All ranks of the job, with no save under way. A process with no group is a party of one."""
    table = job_table() if dist.is_initialized() else vars(_alone)
    if "checkpoint party" not in table:
        table["checkpoint party"] = Party(job_channel("checkpoints") if dist.is_initialized() else SoloChannel(0))
    table["checkpoint party"].finish_background()
    return table["checkpoint party"]
