"""One rank's file: safetensors, with a checksum for each tensor in its metadata."""

import ctypes
import itertools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from shardwise.checkpoint.deferred import computed
from shardwise.errors import CheckpointError

THREADS = 8
EARLY_WRITE_BYTES, SYNC_FILE_RANGE_WRITE = 1 << 18, 2
BATCH_BYTES, MOST_IN_BATCH = 1 << 22, 4096
DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
# Linux would otherwise leave the disk idle until the final sync.
_start_writing = getattr(ctypes.CDLL(None), "sync_file_range", None)


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def in_threads(work: Callable[[Any], Any], items: Sequence[Any], sizes: Sequence[int], threads: int) -> list[Any]:
    """`work` on each item. Small ones go in batches, since handing over a task costs as much as 100 kB of work."""
    ends = itertools.accumulate(size + BATCH_BYTES // MOST_IN_BATCH for size in sizes)
    batches = itertools.groupby(zip(items, ends, strict=True), lambda pair: pair[1] // BATCH_BYTES)
    with ThreadPoolExecutor(threads) as pool:
        done = pool.map(lambda batch: [work(item) for item, _ in batch], [list(batch) for _, batch in batches])
        return [result for results in done for result in results]


def write_file(path: Path, tensors: Mapping[str, Tensor], own: Any) -> tuple[int, str]:
    """Write and sync a new file that also holds the JSON value `own`. Gives its size and its header's checksum."""
    entries, size = laid_out(tensors)

    def header_with(checksums: list[str]) -> bytes:
        return header_of(entries, {"checksums": " ".join(checksums), "own": json.dumps(own)})

    def write_tensor(name: str) -> str:
        data = bytes_of(computed(tensors[name]))
        write_at(file.fileno(), data, data_start + entries[name]["data_offsets"][0])
        return checksum(data)

    data_start = len(header_with([checksum(b"")] * len(entries)))
    with path.open("xb") as file:
        sizes = [tensors[name].nbytes for name in entries]
        header = header_with(in_threads(write_tensor, list(entries), sizes, THREADS))
        write_at(file.fileno(), header, 0)
        os.fsync(file.fileno())
    return data_start + size, checksum(header)


def laid_out(tensors: Mapping[str, Tensor]) -> tuple[dict[str, dict[str, Any]], int]:
    """The header's entries, and the size of the data."""
    entries, end = {}, 0
    for name in sorted(tensors, key=lambda name: -tensors[name].itemsize):  # so that each is aligned
        tensor, start = tensors[name], end
        end += tensor.nbytes
        entries[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    return entries, end


def header_of(entries: Mapping[str, Any], metadata: Mapping[str, str]) -> bytes:
    text = json.dumps({"__metadata__": {"format": "pt", **metadata}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.to("cpu").resolve_conj().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    start, data = offset, memoryview(data)
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
    if offset - start >= EARLY_WRITE_BYTES and _start_writing is not None:
        _start_writing(descriptor, ctypes.c_int64(start), ctypes.c_int64(offset - start), SYNC_FILE_RANGE_WRITE)


class ShardFile:
    """Mapped, so that it stays readable even if a later save deletes it."""

    def __init__(self, path: Path, size: int, header_checksum: str) -> None:
        self._path = path
        if path.is_symlink() or not path.is_file():
            raise CheckpointError(f"{path} is missing, or is not a plain file. Restore it, or load another checkpoint.")
        if (found := path.stat().st_size) != size:
            raise self._damaged(f"it has {found} bytes instead of {size}")
        # Unlike Python's own mmap, this keeps no descriptor open, and a checkpoint may have thousands of files.
        self._map = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8, device="cpu").numpy().data
        self._start = 8 + int.from_bytes(self._map[:8], "little")
        if self._start > size or checksum(self._map[: self._start]) != header_checksum:
            raise self._damaged("its header fails its checksum")
        self.entries = json.loads(bytes(self._map[8 : self._start]))
        metadata = self.entries.pop("__metadata__")
        self._checksums = dict(zip(self.entries, metadata["checksums"].split(), strict=True))
        self.own = json.loads(metadata["own"])

    def tensor(self, name: str) -> Tensor:
        """A view of the file, not yet verified."""
        if name not in self.entries:
            raise self._damaged(f"it lacks {name}")
        dtype, shape = DTYPES[self.entries[name]["dtype"]], self.entries[name]["shape"]
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self.bytes_of(name), dtype=dtype).view(shape)

    def verify(self, name: str) -> None:
        if checksum(self.bytes_of(name)) != self._checksums[name]:
            raise self._damaged(f"{name} fails its checksum")

    def bytes_of(self, name: str) -> memoryview:
        start, end = self.entries[name]["data_offsets"]
        return self._map[self._start + start : self._start + end]

    def _damaged(self, how: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is damaged: {how}. Restore it, or load another checkpoint.")
