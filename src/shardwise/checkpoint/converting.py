"""Turning a checkpoint of `torch.distributed.checkpoint` into ours."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.deferred import deferred
from shardwise.checkpoint.party import current_party
from shardwise.checkpoint.saving import save
from shardwise.errors import CheckpointError


def convert_from_pytorch(
    source: str | os.PathLike, *, checkpoint_id: str | os.PathLike, unpickle: bool = False
) -> None:
    """Write the checkpoint that `torch.distributed.checkpoint.save` left in `source` anew, a few tensors at a time.

    Reading that format unpickles, which can run any code, so `unpickle=True` must say that you trust the folder.
    """
    if not unpickle:
        raise CheckpointError(
            f"Reading {source} unpickles it, which can run any code. If you trust it, pass unpickle=True, "
            "or --unpickle to the command."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # it doubts that one process is meant to read
        save(current_party().attempt(lambda: _read(Path(source))), checkpoint_id=checkpoint_id)


def _read(folder: Path) -> dict[Any, Any]:
    from torch.distributed import checkpoint as theirs  # slow to import

    if not (folder / ".metadata").is_file():
        raise CheckpointError(f"{folder} has no .metadata file, so it is not a checkpoint in PyTorch's format.")
    metadata = theirs.FileSystemReader(folder).read_metadata()

    class Reader(theirs.FileSystemReader):
        def read_metadata(self, *_: Any, **__: Any) -> Any:
            return metadata  # or each tensor would read all of it again

    def fill(state: dict[str, Any]) -> dict[str, Any]:
        planner = theirs.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            theirs.load(state, storage_reader=Reader(folder), planner=planner, no_dist=True)
        except theirs.CheckpointException as error:  # not an Exception
            raise CheckpointError(f"{folder} cannot be read: {next(iter(error.failures.values()))[0]!r}") from error
        return state

    def read(key: str, entry: Any) -> Tensor:
        return fill({key: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")})[key]

    entries: dict[str, Any] = metadata.state_dict_metadata
    values = fill({key: None for key, entry in entries.items() if not isinstance(entry, theirs.TensorStorageMetadata)})
    state: dict[Any, Any] = {}
    for key, entry in entries.items():
        *path, last = (metadata.planner_data or {}).get(key, (key,))
        place = state
        for step in path:
            place = place.setdefault(step, {})
        place[last] = (
            values[key] if key in values else deferred(partial(read, key, entry), entry.size, entry.properties.dtype)
        )
    return _with_first_types(state)


def _with_first_types(value: Any) -> Any:
    """PyTorch's paths have numbers for the places in lists, and text for all the keys of dicts."""
    if type(value) is not dict or not value:
        return value
    items = {key: _with_first_types(item) for key, item in value.items()}
    if all(type(key) is int for key in items):
        return [items.get(place, {}) for place in range(max(items) + 1)]  # it leaves empty dicts out
    # Such as an optimizer's state by position, or a scheduler's milestones; not the weights of a ParameterList.
    is_numbered = all(str(key).isdecimal() and not isinstance(item, Tensor) for key, item in items.items())
    return {int(key): item for key, item in items.items()} if is_numbered else items
