"""Kills saving ranks at random moments, and checks after each kill that no finished checkpoint is lost."""

import argparse
import ctypes
import itertools
import mmap
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from shardwise.checkpoint import async_save, load, save
from shardwise.mesh import default_mesh, start_process_group

RANKS, TENSORS, ROWS = 2, 12, 1 << 16


def keep_saving(rank, folder, store, first, finished):
    start_process_group("cpu", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    parts = [torch.empty(ROWS) for _ in range(TENSORS)]
    tensors = [DTensor.from_local(part, default_mesh(), [Shard(0)]) for part in parts]
    for step in itertools.count(first):
        for number, part in enumerate(parts):
            part.fill_(step * TENSORS + number)
        future = (save if step % 2 else async_save)({"step": step, "tensors": tensors}, checkpoint_id=folder)
        if future is not None:
            future.result()
        finished.value = max(finished.value, step)


def kill_once(folder, store, first, chance):
    """Gives the last step whose save had returned on some rank."""
    finished, pids = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8)), []
    for rank in range(RANKS):
        if not (pid := os.fork()):
            try:
                keep_saving(rank, folder, store, first, finished)
            finally:
                os._exit(0)
        pids.append(pid)
    deadline = time.monotonic() + 60
    while not finished.value:
        assert time.monotonic() < deadline, "The ranks finished no save."
        time.sleep(0.001)
    time.sleep(chance.uniform(0, 0.1))
    for victim in chance.sample(pids, chance.randint(1, RANKS)):
        os.kill(victim, signal.SIGKILL)
    for pid in pids:
        os.waitpid(pid, 0)  # a survivor must end by itself
    return finished.value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint_soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    chance, outcomes, state = random.Random(0), Counter(), {"step": 0}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "checkpoint"
        for kill in range(parser.parse_args().kills):
            finished = kill_once(folder, f"{scratch}/store-{kill}", state["step"] + 1, chance)
            load(state := {"step": None, "tensors": None}, checkpoint_id=folder)
            assert state["step"] >= finished, f"Step {finished} was lost."
            for number, tensor in enumerate(state["tensors"]):
                assert torch.equal(tensor, torch.full((RANKS * ROWS,), float(state["step"] * TENSORS + number)))
            outcomes["the save under way" if state["step"] > finished else "the last finished save"] += 1
    print("Nothing was lost. The folder held", " and ".join(f"{what} {n} times" for what, n in outcomes.items()))
