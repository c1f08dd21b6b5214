"""Sees how set-up, the engine's time and its memory grow with ten times the blocks, parameters or simulated ranks."""

import gc
import statistics
import time
import tracemalloc
from functools import partial

import torch
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.engines import ENGINES
from benchmarks.measure import pretend_to_be_one_of, zero_gradients
from benchmarks.survey.models import Patchwork, Residuals
from shardwise.launcher import RankPool

WIDTH, STEPS, ROUNDS = 100, 9, 3
JOBS = {  # blocks, parameters in each, and ranks
    "Usual": (32, 10, 8),
    "10x the blocks": (320, 10, 8),
    "10x the parameters": (32, 100, 8),
    "10x the ranks": (32, 10, 80),
    "128x the ranks": (32, 10, 1024),
}


def timed(work):
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def step(model, optimizer):
    model(torch.ones(1, WIDTH))["loss"].backward()
    zero_gradients(optimizer)
    optimizer.step()
    optimizer.zero_grad()


def measure(blocks, parameters, ranks):
    """Milliseconds to shard and take a first step, and of a later one; and the MiB of Python objects that stay."""
    pretend_to_be_one_of(ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    models = [Residuals(Patchwork(WIDTH, parameters) for _ in range(blocks)) for _ in range(2)]
    gc.collect()
    start = time.perf_counter()
    step(*(ready := ENGINES["shardwise"](models[0], mesh)))
    set_up = 1000 * (time.perf_counter() - start)
    later = statistics.median(timed(partial(step, *ready)) for _ in range(STEPS))
    tracemalloc.start()
    step(*(ready := ENGINES["shardwise"](models[1], mesh)))
    gc.collect()
    held = tracemalloc.get_traced_memory()[0] / 2**20
    tracemalloc.stop()
    return set_up, later, held


def main():
    print("| Job | Set-up, ms | Step, ms | Objects, MiB |\n|---|---:|---:|---:|")
    with RankPool(1, "cpu", lambda rank: {"OMP_NUM_THREADS": "1"}) as pool:
        rounds = [[pool.run(partial(measure, *job))[0] for job in JOBS.values()] for _ in range(ROUNDS)]
    for name, *found in zip(JOBS, *rounds, strict=True):
        set_up, later, held = map(min, zip(*found, strict=True))
        print(f"| {name} | {set_up:,.0f} | {later:,.0f} | {held:.1f} |")


if __name__ == "__main__":
    main()
