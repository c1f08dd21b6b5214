"""The training loop, and the whole job around it."""

import io
import math
import signal
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardwise.errors import InputError, ShardwiseError
from shardwise.finetune.job import Job, prepare
from shardwise.finetune.memory import Fit
from shardwise.finetune.models import export
from shardwise.finetune.packing import check_apart
from shardwise.finetune.placing import sharded_model
from shardwise.finetune.report import Report, announce, reporting
from shardwise.finetune.request import MODEL_FOLDER, Request
from shardwise.finetune.resuming import Saves, open_run
from shardwise.finetune.settings import check_settings, differences, settings_of
from shardwise.finetune.stopping import StopRequest
from shardwise.finetune.summary import Effort, peak_memory, sample, sum_up
from shardwise.finetune.training import Trainer
from shardwise.launcher import RankPool, launch
from shardwise.mesh import started_by_torchrun


def finetune(request: Request, pool: RankPool | None = None) -> int:
    """Gives the command's exit status. `pool` has the job's ranks, if they were started ahead."""
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch, (stop := StopRequest(Path(scratch))).listening():
        job = (_prepare_together if started_by_torchrun() else _prepare_alone)(request, Path(scratch))
        if job is None:
            print(f"This run has finished. Its model is in {request.out / MODEL_FOLDER}")
            return 0
        task = partial(_run_rank, job, stop)
        stopped_by = (pool.run(task) if pool else launch(task, job.ranks, device=job.device))[0]
    return 128 + stopped_by if stopped_by else 0


def _prepare_alone(request: Request, scratch: Path) -> Job | None:
    """None if the run has finished."""
    request.check()
    check_settings(job := prepare(request, scratch))
    return None if (job.out / MODEL_FOLDER).exists() else job


class _Verdict(NamedTuple):
    problem: str | None = None
    settings: dict[str, Any] | None = None
    fit: Fit | None = None


def _prepare_together(request: Request, scratch: Path) -> Job | None:
    """Hosts may see different files. Ranks share what they found, so that none waits for one that has left."""
    job = None

    def attempt() -> _Verdict:
        nonlocal job
        try:
            job = _prepare_alone(request, scratch)
        except InputError as error:
            return _Verdict(problem=str(error))
        return _Verdict(settings=_comparable(job), fit=job.fit) if job else _Verdict()

    verdicts = launch(attempt, device=request.device if torch.cuda.is_available() else "cpu")
    for rank, verdict in enumerate(verdicts):
        if verdict.problem:
            raise InputError(f"Rank {rank}: {verdict.problem}")
    if (first := verdicts[0].settings) is None:
        return None
    for rank, verdict in enumerate(verdicts):
        if verdict.settings is None:
            raise InputError(
                f"Rank {rank} finds a finished run in {request.out}, and rank 0 none. Choose another --out."
            )
        if changes := differences(first, verdict.settings, ("is", f"on rank {rank}")):
            raise InputError(f"The ranks differ. On rank 0, {changes}. Give all hosts the same files and flags.")
    fits = (verdict.fit for verdict in verdicts if verdict.fit)  # hosts may have different GPUs
    return job and replace(job, fit=max(fits, key=lambda fit: fit.caution))


def _comparable(job: Job) -> dict[str, Any]:
    """Hosts may keep the model's folder in different places."""
    return {**settings_of(job), "model": job.source.name and Path(job.source.name).name}


def _run_rank(job: Job, stop: StopRequest) -> int:
    """Gives the number of the signal that stopped the run, or 0."""
    if is_first := dist.get_rank() == 0:
        job.dataset.notes.show()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a sample may hold what the terminal cannot show
    model, effort = sharded_model(job), Effort()
    if job.dataset.is_packed:
        check_apart(model, job.device)
    trainer = Trainer(job, model)
    with open_run(job, trainer.state) as saves, stop.heeded():
        done = saves.resume()
        if is_first:
            announce(job, trainer.parameter_count, sum(weight.numel() for weight in trainer.trained.values()), done)
        with reporting(job, done) if is_first else nullcontext(Report()) as report:
            stopped_by = _train(trainer, job, report, saves, stop, effort)
        saves.finish()
        if not stopped_by:
            export(model, job.source, job.out, has_adapters=job.lora is not None)
    if not stopped_by:
        peak, written = peak_memory(job.device), sample(job, model)
        if is_first:
            sum_up(job, effort, peak, written)
    elif is_first:
        resumes = f"Run the same command to resume after step {saves.last_step}." if saves.last_step else ""
        print(f"Stopped by {signal.Signals(stopped_by).name}. {resumes}", file=sys.stderr)
    return stopped_by


def _train(trainer: Trainer, job: Job, report: Report, saves: Saves, stop: StopRequest, effort: Effort) -> int:
    def evaluate_if_due(step: int) -> None:
        if job.dataset.held_out and job.evaluates_after(step):
            report.evaluation(step, trainer.evaluate(job.dataset.held_out))

    evaluate_if_due(last_good := saves.last_step)
    share = next(shares := trainer.shares_after(saves.last_step))
    for step in range(saves.last_step + 1, job.steps + 1):
        start, tokens = time.perf_counter(), share.batch_tokens
        loss, norm = trainer.step(step, share)
        launched, share = time.perf_counter(), next(shares)  # while a GPU is still at work
        data_seconds = time.perf_counter() - launched
        sums = torch.cat([loss[None], torch.tensor(stop.votes(), device=job.device)])
        dist.all_reduce(sums)
        mean_loss, *votes = sums.tolist()
        report.step(step, mean_loss, gradient_norm := norm.item(), tokens)
        effort.add(tokens, time.perf_counter() - start, data_seconds)
        last_good = step if math.isfinite(gradient_norm) else last_good  # or else the optimizer has skipped it
        if step == job.steps and step - last_good >= min(2, step):
            raise ShardwiseError(
                f"The gradient has not been finite since step {last_good + 1}, so no model was saved. "
                "Lower --learning-rate, or use --precision fp32."
            )
        # Weights that may have gone bad must not push out a checkpoint of good ones.
        if (stopped_by := stop.chosen(votes)) or last_good == step:
            saves.after_step(step, is_last_chance=bool(stopped_by))
        if stopped_by:
            return stopped_by
        evaluate_if_due(step)
    return 0
