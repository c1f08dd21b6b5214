"""The index, which names a checkpoint's files and says how each tensor is cut among them. Replacing it commits."""

import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.checkpoint.folders import replacing
from shardwise.checkpoint.shard_file import checksum
from shardwise.errors import CheckpointError
from shardwise.layout import chunk_box

FORMAT = 1
INDEX_NAME = "shardwise.index.json"
OUR_FILE = re.compile(r"shardwise-[0-9a-f]{16}-(\d+\.safetensors|index\.unfinished)")

Box = tuple[range, ...]


def file_name(token: str, rank: int) -> str:
    return f"shardwise-{token}-{rank}.safetensors"


@dataclass(frozen=True)
class Cutting:
    """A tensor chunked along `cuts`, in order: pairs of an axis of the mesh and a dimension of the tensor."""

    name: str
    shape: Sequence[int]
    mesh_shape: Sequence[int]
    cuts: Sequence[Sequence[int]]

    def box_at(self, coordinate: Sequence[int]) -> Box:
        return chunk_box(self.shape, self.mesh_shape, self.cuts, coordinate)

    def writer_of(self, coordinate: Sequence[int]) -> list[int]:
        """The replica of a part that writes it. The name chooses, which spreads the work."""
        cut, number = {axis for axis, _ in self.cuts}, zlib.crc32(self.name.encode())
        return [at if axis in cut else number % self.mesh_shape[axis] for axis, at in enumerate(coordinate)]

    def parts_in(self, wanted: Box) -> Iterator[tuple[int, Box]]:
        """The stored parts that overlap `wanted`: each one's writer, as a position in the flat mesh, and its box."""

        def descend(depth: int, coordinate: list[int], box: list[range]) -> Iterator[tuple[int, Box]]:
            if depth == len(self.cuts):
                places = enumerate(self.writer_of(coordinate))
                yield sum(at * math.prod(self.mesh_shape[axis + 1 :]) for axis, at in places), tuple(box)
                return
            axis, dim = self.cuts[depth]
            rows, most = overlap(box[dim], wanted[dim]), -(-len(box[dim]) // self.mesh_shape[axis])
            for at in range((rows[0] - box[dim].start) // most, (rows[-1] - box[dim].start) // most + 1):
                coordinate[axis], part = at, box[dim][at * most : (at + 1) * most]
                yield from descend(depth + 1, coordinate, [*box[:dim], part, *box[dim + 1 :]])

        if all(wanted):
            yield from descend(0, [0] * len(self.mesh_shape), list(map(range, self.shape)))


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def commit(folder: Path, token: str, body: dict[str, Any]) -> None:
    """Make `body` the folder's index, durably, and only then delete the files of earlier saves."""
    text = json.dumps(body)
    with replacing(folder / INDEX_NAME, f"shardwise-{token}-index.unfinished") as draft:
        draft.write_text(f'{{"format": {FORMAT}, "checksum": "{checksum(text.encode())}", "body": {text}}}\n', "ascii")
    _delete_files(folder, but=token)


def delete(folder: Path) -> None:
    """The checkpoint, and the folder if it holds nothing else."""
    (folder / INDEX_NAME).unlink(missing_ok=True)
    _delete_files(folder)
    if not any(folder.iterdir()):
        folder.rmdir()


def _delete_files(folder: Path, but: str | None = None) -> None:
    for path in list(folder.iterdir()):
        if OUR_FILE.fullmatch(path.name) and not (but and but in path.name):
            path.unlink(missing_ok=True)


def read_index(folder: Path) -> dict[str, Any]:
    if not (path := folder / INDEX_NAME).is_file():
        hint = " It is in PyTorch's format: use convert_from_pytorch, or `shardwise checkpoint convert`."
        raise CheckpointError(f"{folder} holds no {INDEX_NAME}.{hint * (folder / '.metadata').exists()}")
    try:
        index = json.loads(path.read_bytes())
        if index["format"] > FORMAT:
            raise CheckpointError(f"{path} has format {index['format']}, but this reads {FORMAT}. Upgrade shardwise.")
        body = index["body"]
        is_intact = index["format"] == FORMAT and checksum(json.dumps(body).encode()) == index["checksum"]
        is_inside = OUR_FILE.fullmatch(file_name(body["token"], 0))
    except (ValueError, KeyError, TypeError):
        is_intact = False
    if not is_intact:
        raise CheckpointError(f"{path} is damaged. Restore it, or load another checkpoint.")
    if not is_inside:
        raise CheckpointError(f"{path} points outside its folder, so it is not read.")
    return body
