"""Times a step on real ranks beside FSDP2 and the floor, and traces how much of the communication is hidden.

Run it under torchrun. Without that, two ranks share one GPU, which shows the overlap but says nothing of speed.
"""

import argparse
import os
from functools import partial

import torch
import torch.distributed as dist
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks.measure import measure_rank, prepare_step
from benchmarks.rows import Row
from shardwise import launch
from shardwise.launcher import RankPool
from shardwise.mesh import default_device_type, started_by_torchrun

WARM_UP_STEPS = 3


def merged(spans):
    """Sorted, and apart from each other."""
    result = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            start, last_end = result.pop()
            end = max(end, last_end)
        result.append((start, end))
    return result


def length(spans):
    return sum(end - start for start, end in merged(spans))


def trace_step(row, path):
    """The milliseconds in which one step's kernels ran: NCCL's, and all others."""
    step = prepare_step(row, "shardwise")
    for _ in range(WARM_UP_STEPS):
        step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        dist.barrier()
        step()
        torch.cuda.synchronize()
    if path and dist.get_rank() == 0:
        profiler.export_chrome_trace(path)
    kernels = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    spans = {True: [], False: []}
    for kernel in kernels:
        if "AllReduce" not in kernel.name:  # the barrier, and the optimizer's check
            spans["nccl" in kernel.name].append((kernel.time_range.start / 1000, kernel.time_range.end / 1000))
    return merged(spans[True]), merged(spans[False])


def plot(communication, compute, path):
    from matplotlib.figure import Figure

    axes, origin = (figure := Figure(figsize=(7.2, 1.7), layout="tight")).subplots(), min(communication + compute)[0]
    for lane, spans in enumerate((communication, compute)):
        axes.broken_barh([(start - origin, end - start) for start, end in spans], (lane - 0.4, 0.8), color=f"C{lane}")
    axes.set_yticks([0, 1], ["NCCL", "Compute"])
    axes.set_xlabel("Milliseconds of one step")
    figure.savefig(path)


def on_rank(arguments):
    device, is_first = default_device_type(), dist.get_rank() == 0
    sizes = arguments.width, arguments.blocks, arguments.tokens, dist.get_world_size(), arguments.steps
    row = Row("", *sizes, device=device)
    for engine in arguments.engines:
        found = measure_rank(row, engine)
        dist.all_reduce(slowest := torch.tensor(found.milliseconds, device=device), dist.ReduceOp.MAX)
        if is_first:
            print(f"{engine}: {slowest:.1f} ms a step, {found.peak_bytes / 2**20:,.0f} MiB", flush=True)
    if device == "cuda":
        communication, compute = trace_step(row, arguments.trace)
        both = length(communication) + length(compute) - length(communication + compute)
        if is_first:
            print(
                f"NCCL ran for {length(communication):.1f} ms, compute for {length(compute):.1f}, both for {both:.1f}."
            )
        if is_first and arguments.plot:
            plot(communication, compute, arguments.plot)


def main():
    parser = argparse.ArgumentParser(prog="torchrun ... -m benchmarks.cluster", description=__doc__)
    for option, default in {"width": 2048, "blocks": 16, "tokens": 8192, "steps": 10}.items():
        parser.add_argument(f"--{option}", type=int, default=default, help=f"default: {default}")
    engines = ["floor", "shardwise", "fsdp2"]
    parser.add_argument("--engines", nargs="*", choices=engines, default=engines, help="those to time")
    parser.add_argument("--trace", metavar="FILE", help="write rank 0's trace, for Perfetto")
    parser.add_argument("--plot", metavar="FILE", help="draw it")
    task = partial(on_rank, parser.parse_args())
    if started_by_torchrun():
        launch(task)
        return
    # NCCL lets ranks share a GPU if each believes that it is on its own host.
    with RankPool(2, default_device_type(), lambda rank: {"NCCL_HOSTID": f"{os.getpid()}-{rank}"}) as pool:
        pool.run(task)


if __name__ == "__main__":
    main()
