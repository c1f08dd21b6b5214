"""The training loop, and the whole job around it."""

import math
import signal
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.finetune.job import Job, prepare
from shardwise.finetune.models import export
from shardwise.finetune.report import Record, reporting
from shardwise.finetune.request import MODEL_FOLDER, Request
from shardwise.finetune.resuming import Saves, check_settings, open_run
from shardwise.finetune.speed import sped_up
from shardwise.finetune.stopping import StopRequest
from shardwise.launcher import launch
from shardwise.mesh import default_mesh, grid_mesh
from shardwise.optim import AdamW, clip_grad_norm_
from shardwise.optim.adamw import MAX_SKIPPED_STEPS
from shardwise.policies import MixedPrecisionPolicy

MAX_GRADIENT_NORM = 1.0


def finetune(request: Request) -> int:
    """Gives the command's exit status."""
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch, (stop := StopRequest(Path(scratch))).listening():
        job = prepare(request, Path(scratch))
        check_settings(job)
        if (job.out / MODEL_FOLDER).exists():
            print(f"This run has finished. Its model is in {job.out / MODEL_FOLDER}")
            return 0
        stopped_by = launch(partial(_run_rank, job, stop), job.ranks, device=job.device)[0]
    return 128 + stopped_by if stopped_by else 0


def _run_rank(job: Job, stop: StopRequest) -> int:
    """Gives the number of the signal that stopped the run, or 0."""
    torch.manual_seed(job.batches.seed)
    policy = MixedPrecisionPolicy(param_dtype=job.compute_dtype, reduce_dtype=torch.float32)
    size, is_first = job.tensor_parallel, dist.get_rank() == 0
    mesh = grid_mesh(("dp", "tp"), size, job.device) if size > 1 else default_mesh(job.device)
    # No dropout, so that losses do not depend on the number of ranks.
    model = job.source.load(tensor_parallel=size, mesh=mesh, mp_policy=policy).eval()
    optimizer = AdamW(model.parameters(), lr=job.learning_rate, weight_decay=0.0, max_skipped_steps=job.steps)
    with open_run(job, {"model": model, "optim": optimizer}) as saves, stop.heeded():
        done = saves.resume()
        with reporting(job, model.num_parameters(), done) if is_first else nullcontext(lambda *_: None) as record:
            stopped_by = _train(model, optimizer, job, record, saves, stop)
        saves.finish()
        if not stopped_by:
            export(model, job.source, job.out / MODEL_FOLDER)
    if is_first and stopped_by:
        resumes = f"Run the same command to resume after step {saves.last_step}." if saves.last_step else ""
        print(f"Stopped by {signal.Signals(stopped_by).name}. {resumes}", file=sys.stderr)
    elif is_first:
        print(f"Saved the model in {job.out / MODEL_FOLDER}")
    return stopped_by


def _update(model: Any, optimizer: AdamW, tokens: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss * weight
    loss.backward()
    norm = clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), norm


def _train(model: Any, optimizer: AdamW, job: Job, record: Record, saves: Saves, stop: StopRequest) -> int:
    update, done, skipped = sped_up(_update, job, model.num_parameters()), saves.last_step, 0
    for step, batch in zip(range(done + 1, job.steps + 1), job.batches.after(done), strict=False):
        tokens = torch.from_numpy(batch).tensor_split(job.replicas)[dist.get_rank() // job.tensor_parallel]
        # Weighted so that the mean over ranks is the batch's mean, even if their shares differ.
        loss, norm = update(model, optimizer, tokens.to(job.device), len(tokens) * job.replicas / len(batch))
        sums = torch.cat([loss[None].float() / job.ranks, torch.tensor(stop.votes(), device=job.device)])
        dist.all_reduce(sums)
        mean_loss, *votes = sums.tolist()
        record(step, mean_loss, gradient_norm := norm.item())
        skipped = 0 if math.isfinite(gradient_norm) else skipped + 1  # by the optimizer
        if skipped > MAX_SKIPPED_STEPS or (step == job.steps and skipped >= min(2, step)):
            raise ShardwiseError(
                f"The gradient has not been finite since step {step - skipped + 1}, so no model was saved. "
                "Lower --learning-rate, or use --precision fp32."
            )
        # Weights that may have gone bad must not push out a checkpoint of good ones.
        if (stopped_by := stop.chosen(votes)) or not skipped:
            saves.after_step(step, is_last_chance=bool(stopped_by))
        if stopped_by:
            return stopped_by
    return 0
