"""Turning a request into a job with every choice made. All that can be refused is refused here."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from shardwise.errors import InputError
from shardwise.finetune.data.batches import Batches
from shardwise.finetune.data.examples import read_examples, texts_in
from shardwise.finetune.data.notes import Notes
from shardwise.finetune.dataset import Dataset, prepare_dataset
from shardwise.finetune.lora import ALL_LINEAR, Lora
from shardwise.finetune.memory import Fit, choose_fit
from shardwise.finetune.models import ModelSource, choose_template, find_model, new_model
from shardwise.finetune.request import DEFAULT_BATCH_SIZE, DEFAULT_LORA_RANK, Request
from shardwise.finetune.schedule import Schedule
from shardwise.host_memory import ranks_on_host
from shardwise.launcher import check_ranks, default_ranks
from shardwise.mesh import default_device_type, started_by_torchrun


@dataclass(frozen=True, kw_only=True)
class Job:
    request: Request
    source: ModelSource
    lora: Lora | None
    dataset: Dataset
    batch_size: int
    schedule: Schedule
    precision: str
    ranks: int
    device: str
    fit: Fit

    @property
    def out(self) -> Path:
        return self.request.out

    @property
    def steps(self) -> int:
        return self.schedule.steps

    @property
    def length(self) -> int:
        return self.dataset.training.length

    @property
    def batches(self) -> Batches:
        return Batches(self.dataset.training, self.batch_size, self.request.seed)

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def replicas(self) -> int:
        """The number of shares that a batch is cut into."""
        return self.ranks // self.request.tensor_parallel

    @property
    def micro_batches(self) -> int:
        """The number of parts that each share is cut into."""
        share = -(-self.batch_size // self.replicas)
        return -(-share // self.fit.micro_batch_size)

    def evaluates_after(self, step: int) -> bool:
        every = self.request.eval_every or self.batches.steps_per_pass
        return self.dataset.held_out is not None and (step % every == 0 or step == self.steps)


def prepare(request: Request, scratch: Path) -> Job:
    """`scratch` is a folder that must last as long as the job."""
    device = request.device or default_device_type()
    ranks = _choose_ranks(request, device)
    replicas, leftover = divmod(ranks, request.tensor_parallel)
    if leftover:
        raise InputError(f"--tensor-parallel {request.tensor_parallel} does not divide the {ranks} ranks. Change one.")
    batch_size = request.batch_size or max(DEFAULT_BATCH_SIZE, replicas)
    if batch_size < replicas:
        raise InputError(f"A batch of {batch_size} leaves some of the {ranks} ranks idle. Raise --batch-size.")
    source = _choose_source(request)
    lora = _choose_lora(request, source)
    dataset = prepare_dataset(request, source, scratch)
    steps = request.steps or math.ceil(round((request.epochs or 1) * dataset.training.count / batch_size, 6)) or 1
    default_rate = 2e-3 if source.name is None else 2e-4 if lora else 5e-5
    warmup = math.ceil(round(request.warmup * (steps if request.warmup < 1 else 1), 6))
    if warmup > steps:
        raise InputError(f"--warmup is {warmup} steps, but the run has {steps}. Lower it, or give a share such as 0.1.")
    peak = default_rate if request.learning_rate is None else request.learning_rate
    has_bf16 = device == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    precision, share = request.precision or ("bf16" if has_bf16 else "fp32"), -(-batch_size // replicas)
    return Job(
        request=request,
        source=source,
        lora=lora,
        dataset=dataset,
        batch_size=batch_size,
        schedule=Schedule(request.schedule, peak, warmup, steps),
        precision=precision,
        ranks=ranks,
        device=device,
        fit=choose_fit(request, source.config, lora, precision, device, ranks, share, dataset.training.length),
    )


def with_choices_made(job: Job) -> Request:
    """The request that gives this job, whatever the defaults become."""
    lora = job.lora
    return replace(
        job.request,
        steps=job.steps,
        epochs=None,
        batch_size=job.batch_size,
        sequence_length=job.length,
        learning_rate=job.schedule.peak,
        precision=job.precision,
        lora=lora is not None,
        lora_rank=lora.rank if lora else None,
        lora_alpha=lora.alpha if lora else None,
        lora_targets=lora.targets if lora else (),
    )


def _choose_ranks(request: Request, device: str) -> int:
    if started_by_torchrun():
        ranks = int(os.environ["WORLD_SIZE"])
        if request.ranks not in (None, ranks):
            raise InputError(f"--ranks is {request.ranks}, but torchrun or Slurm started {ranks}. Leave --ranks out.")
        # Slurm can show each task a GPU of its own, and no other.
        has_own_gpu = not {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"}.isdisjoint(os.environ)
        here = 1 if has_own_gpu else ranks_on_host()
    else:
        ranks = here = request.ranks_or(default_ranks(device))
    try:
        check_ranks(here, device)
    except ValueError as error:
        raise InputError(str(error)) from None
    return ranks


def _choose_source(request: Request) -> ModelSource:
    if request.model is None:
        examples = read_examples(request.data, request, Notes(skips_bad_records=True))
        source = new_model(texts_in(examples))
    else:
        source = find_model(request.model)
    return choose_template(source, request.chat_template)


def _choose_lora(request: Request, source: ModelSource) -> Lora | None:
    if not request.uses_lora:
        return None
    rank = request.lora_rank or DEFAULT_LORA_RANK
    lora = Lora(rank, request.lora_alpha or 2 * rank, request.lora_targets or (ALL_LINEAR,))
    lora.check(source.config)
    return lora
