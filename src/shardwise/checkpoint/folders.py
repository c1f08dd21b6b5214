"""Changes to folders that last through a crash."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from shardwise.errors import CheckpointError


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, draft_name: str | None = None) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` if the block succeeds."""
    draft = path.with_name(draft_name or f"{path.name}.{secrets.token_hex(4)}.unfinished")
    try:
        yield draft
        sync(draft)
        sync(path.parent)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other jobs from writing to it meanwhile."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync(path.parent)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"Another job is writing to {folder}. Choose another folder.") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked data loader may still hold the descriptor
        os.close(descriptor)
