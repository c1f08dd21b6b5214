"""Whether a job is long enough to gain from a compiled step.

This goes by estimates and not by timings, so that the same command always computes in the same way.
"""

from collections.abc import Callable
from typing import Any

from shardwise.finetune.job import Job
from shardwise.step import compile

GPU_FLOPS = 4e14
HOST_SECONDS_PER_BLOCK = 2.5e-3  # of an eager step
GRAPH_SET_UP_SECONDS, GRAPH_SET_UP_STEPS = 2.0, 100  # together, what inspecting and capturing cost
SECONDS_TO_GAIN_FROM_KERNELS = 600.0  # of arithmetic


def sped_up(step: Callable[..., Any], job: Job, parameter_count: int) -> Callable[..., Any]:
    if job.request.compile != "auto":
        return compile(step, kernels=True) if job.request.compile == "on" else step
    if job.device != "cuda":
        return step
    arithmetic = 6 * parameter_count * job.batch_size * job.length / job.ranks / GPU_FLOPS
    blocks = getattr(job.source.config.get_text_config(), "num_hidden_layers", 1)
    host = HOST_SECONDS_PER_BLOCK * blocks * job.micro_batches
    graph_pays = (host - arithmetic) * job.steps > GRAPH_SET_UP_SECONDS + GRAPH_SET_UP_STEPS * host
    graph = graph_pays and not job.fit.offloads
    kernels = arithmetic * job.steps > SECONDS_TO_GAIN_FROM_KERNELS
    return compile(step, kernels=kernels, graph=graph) if graph or kernels else step
