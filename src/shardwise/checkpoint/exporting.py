"""Whole tensors in one ordinary safetensors file, of which only one is in memory at a time."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint import tree
from shardwise.checkpoint.deferred import computed_in_turn, deferred
from shardwise.checkpoint.folders import replacing
from shardwise.checkpoint.names import listed
from shardwise.checkpoint.party import Party
from shardwise.checkpoint.reading import Reader
from shardwise.checkpoint.shard_file import DTYPES, bytes_of, header_of, laid_out, write_at
from shardwise.errors import CheckpointError

WEIGHTS_FILE = "model.safetensors"
Progress = Callable[[int, int], Any]  # takes the bytes written so far, and their total


def stored_weights(folder: Path, key: str) -> dict[str, Tensor]:
    """The tensors under a key of a checkpoint, deferred. Each is verified when it is read."""
    reader = Reader(folder)
    sections = tree.children_of(reader.index["state"]) or {}
    weights = tree.children_of(sections.get(key)) if key else sections
    if not weights or not all(isinstance(node, dict) and "tensor" in node for node in weights.values()):
        raise CheckpointError(f"'{key}' is not a model in {folder}, which has {listed(sections)}. Choose with --key.")

    def read(name: str) -> Tensor:
        tensor = reader.read(name)
        reader.verify()
        return tensor

    entries = {node["tensor"]: reader.index["tensors"][node["tensor"]] for node in weights.values()}
    tensors = {name: deferred(partial(read, name), at["shape"], DTYPES[at["dtype"]]) for name, at in entries.items()}
    return {str(name): tensors[node["tensor"]] for name, node in weights.items()}


def write_weights(
    party: Party,
    weights: Mapping[str, Tensor],
    folder: Path,
    dtype: torch.dtype | None = None,
    progress: Progress = lambda done, total: None,
) -> None:
    """Every rank computes each tensor, which may gather it, and the first writes it. The file is replaced at once."""
    weights = {name: t.to(dtype) if dtype and t.is_floating_point() else t for name, t in weights.items()}
    entries, total = party.attempt(lambda: laid_out(weights))
    header, done = header_of(entries, {}), 0
    with contextlib.ExitStack() as stack:

        def begin() -> int:
            if others := sorted(p.name for p in folder.glob("model[.-]*safetensors*") if _is_split_weights(p)):
                raise CheckpointError(f"{folder} already has weights in {listed(others)}. Choose another folder.")
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(stack.enter_context(replacing(folder / WEIGHTS_FILE)).open("xb"))
            write_at(file.fileno(), header, 0)
            return file.fileno()

        def write(name: str, tensor: Tensor) -> None:
            write_at(descriptor, bytes_of(tensor), len(header) + entries[name]["data_offsets"][0])

        descriptor = party.attempt_on_first(begin)
        for name, tensor in zip(weights, computed_in_turn(weights.values()), strict=True):
            party.attempt_on_first(partial(write, name, tensor))
            progress(done := done + tensor.nbytes, total)
        party.attempt_on_first(stack.close)


def _is_split_weights(path: Path) -> bool:
    """Some readers would take these in place of the new file."""
    return path.name == f"{WEIGHTS_FILE}.index.json" or (path.suffix == ".safetensors" and path.name != WEIGHTS_FILE)
