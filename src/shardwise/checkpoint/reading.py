"""Reading any part of a checkpoint's tensors, however they were cut."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.index import Box, Cutting, file_name, overlap, read_index
from shardwise.checkpoint.shard_file import DTYPES, THREADS, ShardFile, in_threads
from shardwise.errors import CheckpointError


class Reader:
    """What it gives is on the CPU, may be a view of a file, and counts only once `verify` has passed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.index = folder, read_index(folder)
        self._is_by_place = [m.get("by_place") or m["ranks"] == sorted(m["ranks"]) for m in self.index["meshes"]]
        self._files: dict[int, ShardFile] = {}
        self._unverified: dict[tuple[ShardFile, str], None] = {}

    def file(self, rank: int) -> ShardFile:
        if rank not in self._files:
            path = self.folder / file_name(self.index["token"], int(rank))
            self._files[rank] = ShardFile(path, *self.index["files"][rank])
        return self._files[rank]

    def stored(self, rank: int, name: str) -> Tensor:
        tensor = self.file(rank).tensor(name)
        self._unverified[self.file(rank), name] = None
        return tensor

    def read(self, name: str, wanted: Box | None = None) -> Tensor:
        entry = self.index["tensors"][name]
        mesh, wanted = self.index["meshes"][entry["mesh"]], wanted or tuple(map(range, entry["shape"]))
        pieces = []
        ranks = mesh["ranks"] if self._is_by_place[entry["mesh"]] else _holders(mesh, entry["cuts"])
        for position, box in Cutting(name, entry["shape"], mesh["shape"], entry["cuts"]).parts_in(wanted):
            part, shared = self.stored(ranks[position], name), tuple(map(overlap, box, wanted))
            if part.shape != tuple(map(len, box)):
                raise CheckpointError(f"The files in {self.folder} do not match its index at {name}.")
            pieces.append((_slices(shared, wanted), part[_slices(shared, box)]))
        if len(pieces) == 1:
            return pieces[0][1]
        result = torch.empty(tuple(map(len, wanted)), dtype=DTYPES[entry["dtype"]], device="cpu")
        for place, piece in pieces:
            result[place] = piece
        return result

    def verify(self) -> None:
        """Check all that has been read."""
        sizes, threads = [len(file.bytes_of(name)) for file, name in self._unverified], torch.get_num_threads()
        in_threads(lambda pair: pair[0].verify(pair[1]), list(self._unverified), sizes, min(THREADS, threads))
        self._unverified.clear()


def _holders(mesh: dict[str, Any], cuts: list[list[int]]) -> list[int]:
    """For ranks that are listed as their mesh has them. Parts went by their groups, which PyTorch sorts."""
    ranks = torch.tensor(mesh["ranks"], device="cpu").view(mesh["shape"])
    for axis, _ in cuts:
        ranks = ranks.sort(axis).values
    return ranks.flatten().tolist()


def _slices(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
