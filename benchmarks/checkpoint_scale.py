"""Times a checkpoint's planning and measures its index, as one rank of many. No data is written or read."""

import gc
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardwise.channel.base import SoloChannel
from shardwise.checkpoint import saving
from shardwise.checkpoint.index import INDEX_NAME, Cutting, file_name, read_index
from shardwise.checkpoint.party import Party


class Echo(SoloChannel):
    """Every other rank says what this one says."""

    def __init__(self, size):
        super().__init__(0)
        self.ranks = range(size)

    def collect(self, doing):
        return super().collect(doing) * len(self.ranks)


def measure(tensors, ranks, folder):
    mesh = init_device_mesh("cpu", (ranks,))
    state = {f"weight{number}": DTensor.from_local(torch.zeros(3, 2), mesh, [Shard(0)]) for number in range(tensors)}
    gc.freeze()  # or one full collection of PyTorch's own objects would fall on whichever size first sets it off
    start = time.perf_counter()
    plan = saving._Plan(Party(Echo(ranks)), state, folder, copies=False)
    planned = time.perf_counter() - start
    for rank in range(ranks):
        (folder / file_name(plan._token, rank)).touch()
    start = time.perf_counter()
    plan._commit([plan._description], [(0, "0" * 16)] * ranks)
    committed = time.perf_counter()
    for name, entry in read_index(folder)["tensors"].items():  # as a rank of half as many
        list(Cutting(name, entry["shape"], [ranks], entry["cuts"]).parts_in((range(6), range(2))))
    found, size = time.perf_counter() - committed, (folder / INDEX_NAME).stat().st_size
    print(f"| {tensors:,} | {ranks:,} | {planned:.3f} | {committed - start:.3f} | {found:.3f} | {size / 1e3:,.0f} |")


if __name__ == "__main__":
    print("| Tensors | Ranks | Plan a save, s | Commit, s | Find the parts to load, s | Index, kB |")
    for ranks in (8, 128, 1024):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        for tensors in (100, 1_000, 10_000):
            with tempfile.TemporaryDirectory() as scratch:
                measure(tensors, ranks, Path(scratch))
        dist.destroy_process_group()
