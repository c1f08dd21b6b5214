"""The training loop, and the whole job around it."""

import math
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.auto import auto_shard
from shardwise.errors import ShardwiseError
from shardwise.finetune.job import Job, prepare
from shardwise.finetune.models import export
from shardwise.finetune.report import Record, reporting
from shardwise.finetune.request import MODEL_FOLDER, Request
from shardwise.finetune.speed import sped_up
from shardwise.launcher import launch
from shardwise.mesh import default_mesh, grid_mesh
from shardwise.optim import AdamW, clip_grad_norm_
from shardwise.policies import MixedPrecisionPolicy

MAX_GRADIENT_NORM = 1.0


def finetune(request: Request) -> None:
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
        job = prepare(request, Path(scratch))
        launch(partial(_run_rank, job), job.ranks, device=job.device)


def _run_rank(job: Job) -> None:
    torch.manual_seed(job.batches.seed)
    model = job.source.load().eval()  # no dropout, so that losses do not depend on the number of ranks
    policy = MixedPrecisionPolicy(param_dtype=job.compute_dtype, reduce_dtype=torch.float32)
    size = job.tensor_parallel
    mesh = grid_mesh(("dp", "tp"), size, job.device) if size > 1 else default_mesh(job.device)
    auto_shard(model, tensor_parallel=size, mesh=mesh, mp_policy=policy)
    is_first = dist.get_rank() == 0
    with reporting(job, model.num_parameters()) if is_first else nullcontext(lambda *_: None) as record:
        _train(model, job, record)
    export(model, job.source, job.out / MODEL_FOLDER)
    if is_first:
        print(f"Saved the model in {job.out / MODEL_FOLDER}")


def _update(model: Any, optimizer: AdamW, tokens: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss * weight
    loss.backward()
    norm = clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), norm


def _train(model: Any, job: Job, record: Record) -> None:
    optimizer = AdamW(model.parameters(), lr=job.learning_rate, weight_decay=0.0)
    update = sped_up(_update, job, model.num_parameters())
    for step, batch in zip(range(1, job.steps + 1), job.batches, strict=False):
        tokens = torch.from_numpy(batch).tensor_split(job.replicas)[dist.get_rank() // job.tensor_parallel]
        # Weighted so that the mean over ranks is the batch's mean, even if their shares differ.
        loss, norm = update(model, optimizer, tokens.to(job.device), len(tokens) * job.replicas / len(batch))
        dist.all_reduce(loss := loss / job.ranks)
        figures = loss.item(), norm.item()
        if not all(map(math.isfinite, figures)):
            raise ShardwiseError(
                f"The loss or its gradient is not finite at step {step}, so no model was saved. "
                "Lower --learning-rate, or use --precision fp32."
            )
        record(step, *figures)
