"""Times offload on one GPU beside FSDP2's, a resident run and the floor."""

import argparse
import gc
import os
import statistics
import threading
import time
from dataclasses import dataclass
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

import shardwise
from benchmarks.engines import LEARNING_RATE, fused_adamw, our_adamw
from benchmarks.model import Decoder, next_token_loss
from shardwise.launcher import RankPool
from shardwise.sizes import GIB

VOCABULARY, SHAPE, WARM_UP_STEPS = 32000, (4, 2049), 3
SPARE_HOST_BYTES = 2 * GIB


@dataclass(frozen=True)
class Job:
    width: int
    blocks: int
    steps: int = 5
    recomputes: bool = False


ROWS = {  # the job, its contenders, and targets as (slower, quicker, least ratio)
    "large": (
        Job(4096, 20, steps=3),
        ["floor", "auto", *(f"auto:{size}GB" for size in (68, 60, 52, 44, 36)), "fsdp2", "deepspeed"],
        [("fsdp2", "auto", 3), ("deepspeed", "auto", 1)],
    ),
    "small": (
        Job(2048, 16),
        ["floor", "resident", "auto", "cpu", "fsdp2"],
        [("fsdp2", "cpu", 2), ("resident", "auto", 0.97)],
    ),
    "largest": (Job(4096, 49, steps=1, recomputes=True), ["auto"], []),
    "too-large-for-fsdp2": (Job(4096, 32, steps=1, recomputes=True), ["fsdp2"], []),
}


def build(job, place):
    """Block by block, so that the whole model is never on the GPU. `place` shards each."""
    with torch.device("meta"):
        model = Decoder(job.width, job.blocks, VOCABULARY)
    torch.manual_seed(0)
    for part in (*model.blocks, model.embedding, model.norm, model.head):
        for module in part.to_empty(device="cuda").modules():
            getattr(module, "reset_parameters", int)()
        if part in list(model.blocks):
            part.forward = partial(checkpoint, part.forward, use_reentrant=False) if job.recomputes else part.forward
            place(part)
    place(model)
    return model


def sharded(library, policy, make_optimizer, job):
    precision = library.MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    model = build(job, partial(library.fully_shard, mp_policy=precision, offload_policy=policy))
    optimizer = make_optimizer(model.parameters())
    return model, torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad())


def floor(job):
    """Forward and backward alone."""
    model = build(job, lambda module: module.bfloat16())
    return model, torch.Tensor.backward, model.zero_grad


def zero_offload(job):
    import deepspeed

    model = build(job, lambda module: module.bfloat16())
    settings = {
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.01}},
        "zero_optimization": {
            "stage": 2,
            "overlap_comm": True,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]
    return engine, engine.backward, engine.step


def contender(name, job):
    name, _, budget = name.partition(":")
    ours = {
        "resident": shardwise.OffloadPolicy(),
        "auto": shardwise.AutoOffloadPolicy(budget or None),
        "cpu": shardwise.CPUOffloadPolicy(),
    }
    if name in ours:
        return sharded(shardwise, ours[name], our_adamw, job)
    if name == "fsdp2":
        return sharded(fsdp, fsdp.CPUOffloadPolicy(), fused_adamw, job)
    return {"floor": floor, "deepspeed": zero_offload}[name](job)


def _watch_host():
    """Ends this process before the host runs out of memory."""
    while psutil.virtual_memory().available > SPARE_HOST_BYTES:
        time.sleep(0.1)
    print("The host has run out of memory.", flush=True)
    os._exit(1)


def measure(name, job):
    torch.set_num_threads(os.cpu_count())
    gc.collect()  # the last contender's model
    torch.cuda.empty_cache()
    at_start = psutil.virtual_memory().available
    threading.Thread(target=_watch_host, daemon=True).start()
    model, backward, update = contender(name, job)
    generator, marks, losses = torch.Generator("cuda").manual_seed(dist.get_rank()), [], []
    for step in range(WARM_UP_STEPS + job.steps):
        if step == WARM_UP_STEPS:
            torch.cuda.reset_peak_memory_stats()
        tokens = torch.randint(VOCABULARY, SHAPE, generator=generator, device="cuda")
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        events[0].record()
        loss = next_token_loss(model, tokens)
        events[1].record()
        backward(loss)
        events[2].record()
        update()
        events[3].record()
        torch.cuda.synchronize()
        marks.append([events[0].elapsed_time(event) for event in events[1:]])
        losses.append(loss.item())
    forward, through_backward, total = map(statistics.median, zip(*marks[WARM_UP_STEPS:], strict=True))
    return {
        "ms": total,
        "forward": forward,
        "backward": through_backward - forward,
        "update": total - through_backward,
        "first step": marks[0][-1],
        "GPU GiB": torch.cuda.max_memory_allocated() / GIB,
        "host GiB": (at_start - psutil.virtual_memory().available) / GIB,
        "last loss": losses[-1],
    }


def run_row(job, names, targets):
    print(f"\n### {job}\n")
    results, pool = {}, None
    for name in names:
        try:
            pool = pool if pool and pool.is_open else RankPool(1, "cuda")
            (found,) = pool.run(partial(measure, name, job))
            if name in ("fsdp2", "deepspeed"):  # they keep their pinned memory
                pool.close(kill=True)
        except (RuntimeError, ImportError) as error:
            print(f"| {name} | failed: {str(error).strip().splitlines()[-1][:200]} |", flush=True)
            continue
        if not results:
            print(f"| Contender | {' | '.join(found)} |\n|---|{'---:|' * len(found)}")
        results[name] = found
        cells = (f"{value:.{4 if key == 'last loss' else 1}f}" for key, value in found.items())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if pool:
        pool.close(kill=True)
    for slower, quicker, target in targets:
        if slower in results and quicker in results:
            ratio = results[slower]["ms"] / results[quicker]["ms"]
            print(
                f"- {quicker} over {slower}: {ratio:.2f}x (target {target}x, {'met' if ratio >= target else 'MISSED'})"
            )
    return results


def plot(results, path):
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6.4, 3.6), layout="tight")).subplots()
    ours = sorted((found["GPU GiB"], found["ms"]) for name, found in results.items() if name.startswith("auto"))
    axes.plot(*zip(*ours, strict=True), "o-", label="AutoOffloadPolicy, at several budgets")
    for name, label in {"fsdp2": "FSDP2 with CPUOffloadPolicy", "deepspeed": "ZeRO-Offload"}.items():
        if name in results:
            axes.plot(results[name]["GPU GiB"], results[name]["ms"], "s", label=label)
    if "floor" in results:
        axes.axhline(results["floor"]["ms"], color="grey", linestyle=":", label="Forward and backward alone")
    axes.set(xlabel="Peak GPU memory, GiB", ylabel="Step, ms", ylim=(0, None))
    axes.legend(frameon=False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offload", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--contenders", nargs="+", help="such as auto:40GB or deepspeed; default: the row's own")
    parser.add_argument("--plot", metavar="FILE", help="draw the last row's step time against GPU memory")
    arguments = parser.parse_args()
    for job, names, targets in map(ROWS.get, arguments.rows):
        results = run_row(job, arguments.contenders or names, targets)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
