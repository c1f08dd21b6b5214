"""Projects the step time on many GPUs from one GPU's times and bytes, and from assumed links. It is no measurement."""

import argparse
import statistics
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from unittest import mock

import torch

from benchmarks.measure import prepare_step
from benchmarks.rows import GPU, Row
from shardwise import _torch
from shardwise.launcher import RankPool

GPUS_PER_HOST, WARM_UP_STEPS, STEPS = 8, 3, 3
GPU_COUNTS = (8, 16, 64, 256, 1024)


@dataclass(frozen=True)
class Phase:
    milliseconds: float  # with no time on the wire
    collectives: list  # the bytes of each, as a whole tensor


def measure_phases(row):
    """Forward, backward and the update, as one rank of 8 in a fake group."""
    step, marks, sizes = prepare_step(row, "shardwise"), [], []

    def mark(*_):
        marks.append((event := torch.cuda.Event(enable_timing=True), len(sizes)))
        event.record()

    def counting(name):
        def start(group, outputs, inputs, original=getattr(_torch, name)):  # noqa: B008
            sizes.append(max(sum(tensor.nbytes for tensor in side) for side in (outputs, inputs)))
            return original(group, outputs, inputs)

        return mock.patch.object(_torch, name, start)

    step.model.register_forward_hook(mark)
    step.optimizer.register_step_pre_hook(mark)
    times = []
    with counting("all_gather_many"), counting("reduce_scatter_many"):
        for _ in range(WARM_UP_STEPS + STEPS):
            marks.clear()
            mark()
            step()
            mark()
            torch.cuda.synchronize()
            times.append([start.elapsed_time(end) for (start, _), (end, _) in pairwise(marks)])
    medians = map(statistics.median, zip(*times[WARM_UP_STEPS:], strict=True))
    return [Phase(ms, sizes[a:b]) for ms, (_, a), (_, b) in zip(medians, marks, marks[1:], strict=False)]


def project(phases, gpus, links):
    """Milliseconds on the wire, and of the step. A pass takes the longer of its two, and waits for one collective."""
    rate = 1e6 * (links.within_host if gpus <= GPUS_PER_HOST else links.across_hosts)
    *passes, update = phases
    on_wire, step = 0, update.milliseconds * GPUS_PER_HOST / gpus
    for phase in passes:
        each = [(gpus - 1) * (links.hop / 1000 + size / gpus / rate) for size in phase.collectives]
        on_wire += sum(each)
        step += max(phase.milliseconds + max(each), sum(each))
    return on_wire, step + (gpus > GPUS_PER_HOST) * 4 * links.round  # the rounds that open and close each pass


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.projection", description=__doc__)
    for option, default in {"width": 4096, "blocks": 32, "tokens": 8192}.items():
        parser.add_argument(f"--{option}", type=int, default=default, help=f"default: {default}")
    for option, default, unit in [
        ("within-host", 350, "GB/s of bus bandwidth"),
        ("across-hosts", 300, "GB/s of bus bandwidth"),
        ("hop", 5, "microseconds for each step round a ring"),
        ("round", 2, "milliseconds for the ranks to confer across hosts"),
    ]:
        parser.add_argument(f"--{option}", type=float, default=default, help=f"{unit}; default: {default}")
    links = parser.parse_args()
    with RankPool(1, "cuda") as pool:
        row = Row("", links.width, links.blocks, links.tokens, GPUS_PER_HOST, STEPS, **GPU)
        (phases,) = pool.run(partial(measure_phases, row))
    for name, phase in zip(("Forward", "Backward", "Update"), phases, strict=True):
        moved = f"{len(phase.collectives)} collectives of {sum(phase.collectives) / 1e9:.1f} GB in all"
        print(f"- {name}: {phase.milliseconds:.0f} ms, {moved}")
    print("\n| GPUs | Projected ms on the wire | Projected ms per step |\n|---:|---:|---:|")
    for gpus in GPU_COUNTS:
        print(f"| {gpus:,} | " + " | ".join(f"{ms:,.0f}" for ms in project(phases, gpus, links)) + " |")


if __name__ == "__main__":
    main()
