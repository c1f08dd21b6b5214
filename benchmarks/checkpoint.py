"""Times saving and loading a model with AdamW's state, beside PyTorch's checkpoints and a bare write."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import checkpoint as theirs

import shardwise
from benchmarks.model import Decoder, next_token_loss
from shardwise import checkpoint as ours
from shardwise.containers import find_tensors


def write_and_sync(data, path):
    with path.open("wb") as file:
        file.write(data)
        os.fsync(file.fileno())


def clear(folder):
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        folder.mkdir()
    dist.barrier()


def measure_rank(arguments, folder):
    warnings.simplefilter("ignore")
    on_gpu = torch.cuda.is_available()
    model = shardwise.auto_shard(Decoder(arguments.width, arguments.blocks, 32000 if on_gpu else 8192))
    optimizer = shardwise.optim.AdamW(model.parameters())
    next_token_loss(model, torch.randint(99, (1, 9), device="cuda" if on_gpu else "cpu")).backward()
    optimizer.step()
    state = dict(zip(("model", "optim"), ours.get_state_dict(model, optimizer), strict=True))
    size = sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in find_tensors(state))
    data = os.urandom(1 << 20) * (size >> 20)
    seconds = defaultdict(list)

    def timed(name, work):
        dist.barrier()
        start, result = time.perf_counter(), work()
        if on_gpu:
            torch.cuda.synchronize()
        dist.barrier()
        seconds[name].append(time.perf_counter() - start)
        if dist.get_rank() == 0:
            print(f"{name}: {seconds[name][-1]:.3f} s", file=sys.stderr)
        return result

    libraries = {"shardwise": ours, "pytorch": theirs}
    for name, library in libraries.items():
        timed(f"{name} first stall", partial(library.async_save, state, checkpoint_id=folder / "first")).result()
        clear(folder)
    for _ in range(arguments.repeats):
        timed("bare write", partial(write_and_sync, data, folder / f"bare-{dist.get_rank()}"))
        for name, library in libraries.items():
            clear(folder)
            timed(f"{name} save", partial(library.save, state, checkpoint_id=folder / name))
            timed(f"{name} load", partial(library.load, state, checkpoint_id=folder / name))
            clear(folder)
            timed(f"{name} stall", partial(library.async_save, state, checkpoint_id=folder / name)).result()
        clear(folder)
    return {name: statistics.median(found) for name, found in seconds.items()}, len(data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__)
    for option, default in (("--width", 512), ("--blocks", 8), ("--ranks", 2), ("--repeats", 3)):
        parser.add_argument(option, type=int, default=default)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = shardwise.launch(partial(measure_rank, arguments, Path(scratch)), arguments.ranks)
    times = {name: max(found[name] for found, _ in results) for name in results[0][0]}
    print(f"{sum(size for _, size in results) / 1e6:,.0f} MB; bare write and sync {times['bare write']:.3f} s")
    for what in ("save", "load", "stall", "first stall"):
        mine, other = times[f"shardwise {what}"], times[f"pytorch {what}"]
        print(f"{what}: shardwise {mine:.3f} s, PyTorch {other:.3f} s, {other / mine:.2f}x")
