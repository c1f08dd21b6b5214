"""How a job's model lies on its ranks, and what it keeps for backward."""

from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from shardwise.engine.blocks import choose_blocks
from shardwise.finetune.attention import drop_needless_masks
from shardwise.finetune.job import Job
from shardwise.mesh import default_mesh, grid_mesh
from shardwise.policies import AutoOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy


def sharded_model(job: Job) -> Any:
    """In evaluation mode: with no dropout, losses do not depend on the number of ranks."""
    size, recomputes = job.request.tensor_parallel, job.fit.recomputes

    def prepare(model: Any) -> Any:
        if not job.dataset.is_packed:
            drop_needless_masks(model)
        model = job.lora.add_to(model) if job.lora else model
        # Transformers' own switch works only in training mode.
        for block in choose_blocks(model) if recomputes else ():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
        return model

    torch.manual_seed(job.request.seed)
    return job.source.load(
        prepare,
        tensor_parallel=size,
        mesh=_mesh_for(job),
        offload_policy=AutoOffloadPolicy() if job.fit.offloads else OffloadPolicy(),
        mp_policy=MixedPrecisionPolicy(param_dtype=job.compute_dtype, reduce_dtype=torch.float32),
    ).eval()


def _mesh_for(job: Job) -> DeviceMesh:
    if (size := job.request.tensor_parallel) > 1:
        return grid_mesh(("dp", "tp"), size, job.device)
    if job.fit.shard_ranks < job.ranks:
        return grid_mesh(("replicate", "shard"), job.fit.shard_ranks, job.device)
    return default_mesh(job.device)
