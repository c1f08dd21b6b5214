"""How a job's model lies on its ranks, and what it keeps for backward."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from shardwise.engine.blocks import choose_blocks
from shardwise.finetune.job import Job
from shardwise.mesh import default_mesh, grid_mesh
from shardwise.policies import MixedPrecisionPolicy


def sharded_model(job: Job) -> Any:
    """In evaluation mode: with no dropout, losses do not depend on the number of ranks."""
    size, recomputes = job.request.tensor_parallel, job.request.activation_checkpointing == "on"

    def prepare(model: Any) -> Any:
        model = job.lora.add_to(model) if job.lora else model
        # Transformers' own switch works only in training mode.
        for block in choose_blocks(model) if recomputes else ():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
        return model

    torch.manual_seed(job.request.seed)
    return job.source.load(
        prepare,
        tensor_parallel=size,
        mesh=grid_mesh(("dp", "tp"), size, job.device) if size > 1 else default_mesh(job.device),
        mp_policy=MixedPrecisionPolicy(param_dtype=job.compute_dtype, reduce_dtype=torch.float32),
    ).eval()
