"""A run's folder, and the checkpoints from which it goes on."""

import re
import secrets
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from shardwise.checkpoint import async_save, load, save
from shardwise.checkpoint.folders import claimed, sync
from shardwise.checkpoint.index import INDEX_NAME, delete
from shardwise.checkpoint.party import Party, current_party
from shardwise.errors import CheckpointError, InputError
from shardwise.finetune.job import Job
from shardwise.finetune.request import CHECKPOINTS_FOLDER, METRICS_FILE, SAVE_EVERY
from shardwise.finetune.settings import check_settings, write_settings


@contextmanager
def open_run(job: Job, state: dict[str, Any]) -> Iterator["Saves"]:
    """For all ranks. Keeps other jobs out of the folder."""
    party = current_party()
    with ExitStack() as stack:

        def begin() -> None:
            stack.enter_context(claimed(job.out))
            check_settings(job)  # another job may have begun since the first check
            write_settings(job)

        party.attempt_on_first(begin)
        every = SAVE_EVERY if job.request.save_every is None else job.request.save_every
        if every and not _is_shared(party, job.out):
            if job.request.save_every:
                raise InputError(f"Checkpoints need an --out that all hosts share, and {job.out} is not one.")
            if party.rank == 0:
                print(f"This run saves no checkpoints, since not all hosts share {job.out}.", file=sys.stderr)
            every = 0
        saves = Saves(job, state, every)
        stack.callback(saves.wait)  # so that an error in training does not cost the save that is under way
        yield saves


class Saves:
    def __init__(self, job: Job, state: dict[str, Any], every: int) -> None:
        self._job, self._state, self._every = job, state, every
        self._folder = job.out / CHECKPOINTS_FOLDER
        self._saving: Future | None = None
        self.last_step = 0

    def resume(self) -> int:
        """Load the newest checkpoint, if there is one, and give its step."""
        party = current_party()
        self.last_step = party.share(party.attempt_on_first(lambda: max(self._whole_steps(), default=0)))[0]
        if self.last_step:
            try:
                load(self._state, checkpoint_id=(path := self._path_of(self.last_step)))
            except CheckpointError as error:
                raise CheckpointError(f"{error} To go back to an earlier step, remove {path}.") from error
        return self.last_step

    def after_step(self, step: int, is_last_chance: bool) -> None:
        is_due = self._every and (is_last_chance or step % self._every == 0)
        if is_due or (self._saving is not None and self._saving.done()):
            self.finish()
        if is_due:
            if dist.get_rank() == 0:
                sync(self._job.out / METRICS_FILE)
            self.last_step = step
            self._saving = (save if is_last_chance else async_save)(self._state, checkpoint_id=self._path_of(step))

    def wait(self) -> None:
        if self._saving is not None:
            self._saving.exception()

    def finish(self) -> None:
        """Wait for the last save, and only then delete the checkpoints that it makes spare."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()
        if dist.get_rank() == 0:
            kept = sorted(self._whole_steps())[-self._job.request.keep :]
            for step in set(self._steps()).difference(kept):
                delete(self._path_of(step))

    def _steps(self) -> list[int]:
        names = (path.name for path in self._folder.glob("step-*") if path.is_dir() and not path.is_symlink())
        return [int(found[1]) for name in names if (found := re.fullmatch(r"step-([1-9][0-9]*)", name))]

    def _whole_steps(self) -> list[int]:
        return [step for step in self._steps() if (self._path_of(step) / INDEX_NAME).exists()]

    def _path_of(self, step: int) -> Path:
        return self._folder / f"step-{step}"


def _is_shared(party: Party, folder: Path) -> bool:
    """By a file with a new name, which no host can have cached as absent."""
    probe = folder / f".probe-{party.share(secrets.token_hex(8))[0]}"
    party.attempt_on_first(probe.touch)
    party.attempt(lambda: folder.mkdir(parents=True, exist_ok=True))
    is_seen = all(party.share(probe.exists()))
    party.attempt_on_first(probe.unlink)
    return is_seen
