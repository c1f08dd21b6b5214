"""One engine on one row, in fresh processes."""

import gc
import statistics
import threading
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.engines import STEP_WRAPPERS, engines_for
from benchmarks.model import Decoder, next_token_loss
from shardwise.launcher import RankPool

WARM_UP_STEPS, MEMORY_STEPS, LONGEST_SEQUENCE = 6, 3, 2048


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    peak_bytes: float  # per rank
    losses: list
    first_step_seconds: float
    warm_up_seconds: float
    explanation: str


def start_ranks(row):
    environment = {"OMP_NUM_THREADS": str(row.threads), **row.environment}
    return RankPool(1 if row.fake else row.ranks, row.device, lambda rank: environment)


def measure(row, engine, pool):
    results = pool.run(partial(measure_rank, row, engine))
    return replace(
        results[0],
        milliseconds=max(result.milliseconds for result in results),
        peak_bytes=statistics.mean(result.peak_bytes for result in results),
    )


def pretend_to_be_one_of(ranks):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.get_backend() != "fake" or dist.get_world_size() != ranks:
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def prepare_step(row, engine):
    """A function that trains on this rank's next batch and returns the loss."""
    warnings.simplefilter("ignore", FutureWarning)
    if row.fake:
        pretend_to_be_one_of(row.ranks)
    sizes = {"dp": row.replicas, "tp": row.tensor_parallel} if row.tensor_parallel > 1 else {"dp": row.ranks}
    mesh = init_device_mesh(row.device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    torch.manual_seed(0)
    with torch.device(row.device):
        model = Decoder(row.width, row.blocks, row.vocabulary)
    model, optimizer = engines_for(row)[engine](model, mesh)
    generator = torch.Generator(row.device).manual_seed(1 + dist.get_rank() // row.tensor_parallel)
    length = min(row.tokens, LONGEST_SEQUENCE)

    def train(model, optimizer, tokens):
        loss = next_token_loss(model, tokens)
        loss.backward()
        if row.fake and row.replicas > 1:
            zero_gradients(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    wrapped = STEP_WRAPPERS[engine](train, mesh) if engine in STEP_WRAPPERS else train

    def step():
        shape = (row.tokens // length, length + 1)
        return wrapped(model, optimizer, torch.randint(row.vocabulary, shape, generator=generator, device=row.device))

    step.model, step.optimizer, step.explain = model, optimizer, getattr(wrapped, "explain", str)
    return step


def zero_gradients(optimizer):
    """A fake reduce leaves garbage. That would make the weights NaN, on which a GPU runs about 7% faster."""
    gradients = (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    torch._foreach_zero_([getattr(gradient, "_local_tensor", gradient) for gradient in gradients])


def peak_bytes(row, step):
    """On the GPU, the allocator's peak. On the CPU, sampled PSS, which splits shared pages among their users."""
    if row.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step()
        # A replay allocates nothing, so only the reserved memory shows what a graph holds.
        return torch.cuda.max_memory_reserved() if row.compiles else torch.cuda.max_memory_allocated()
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(psutil.Process().memory_full_info().pss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    for _ in range(MEMORY_STEPS):
        step()
    done.set()
    sampler.join()
    return max(samples)


def measure_rank(row, engine):
    gc.collect()  # an earlier engine's model, if this process is reused
    torch.compiler.reset()
    torch.cuda.empty_cache()
    step = prepare_step(row, engine)
    synchronize = torch.cuda.synchronize if row.device == "cuda" else dist.barrier
    losses, seconds = [], []
    for _ in range(WARM_UP_STEPS + row.steps):
        synchronize()
        start = time.perf_counter()
        losses.append(step())
        synchronize()
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[WARM_UP_STEPS:])
    return Measurement(
        median * 1000,
        peak_bytes(row, step),
        [loss.item() for loss in losses],
        seconds[0],
        sum(seconds[:WARM_UP_STEPS]),
        step.explain(),
    )


def soak_rank(row, steps):
    """Peak memory after a tenth of the steps, and after all."""
    step, peaks = prepare_step(row, "shardwise"), []
    for count in (steps // 10, steps - steps // 10):
        for _ in range(count):
            step()
        peaks.append(peak_bytes(row, step))
    return peaks
