"""Turning a request into a job with every choice made. All that can be refused is refused here."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from shardwise.errors import InputError
from shardwise.finetune.data import Batches, read_text, write_tokens
from shardwise.finetune.models import ModelSource, find_model, new_model
from shardwise.finetune.request import DEFAULT_BATCH_SIZE, DEFAULT_SEQUENCE_LENGTH, Request
from shardwise.launcher import check_ranks
from shardwise.mesh import default_device_type, started_by_torchrun


@dataclass(frozen=True, kw_only=True)
class Job:
    out: Path
    source: ModelSource
    batches: Batches
    steps: int
    learning_rate: float
    compute_dtype: torch.dtype
    ranks: int
    tensor_parallel: int
    device: str
    compile: str
    save_every: int | None
    keep: int

    @property
    def replicas(self) -> int:
        """The number of shares that a batch is cut into."""
        return self.ranks // self.tensor_parallel


def prepare(request: Request, scratch: Path) -> Job:
    """`scratch` is a folder that must last as long as the job."""
    device = request.device or default_device_type()
    ranks = _choose_ranks(request.ranks, device, request.tensor_parallel)
    replicas, leftover = divmod(ranks, request.tensor_parallel)
    if leftover:
        raise InputError(f"--tensor-parallel {request.tensor_parallel} does not divide the {ranks} ranks. Change one.")
    batch_size = request.batch_size or max(DEFAULT_BATCH_SIZE, replicas)
    if batch_size < replicas:
        raise InputError(f"A batch of {batch_size} leaves some of the {ranks} ranks idle. Raise --batch-size.")
    source = new_model(read_text(request.data)) if request.model is None else find_model(request.model)
    batches = _prepare_batches(request, source, batch_size, scratch / "tokens")
    has_bf16 = device == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    precision = request.precision or ("bf16" if has_bf16 else "fp32")
    default_rate = 2e-3 if source.name is None else 5e-5
    return Job(
        out=request.out,
        source=source,
        batches=batches,
        steps=request.steps or batches.steps_per_pass,
        learning_rate=default_rate if request.learning_rate is None else request.learning_rate,
        compute_dtype=torch.bfloat16 if precision == "bf16" else torch.float32,
        ranks=ranks,
        tensor_parallel=request.tensor_parallel,
        device=device,
        compile=request.compile,
        save_every=request.save_every,
        keep=request.keep,
    )


def _choose_ranks(asked: int | None, device: str, tensor_parallel: int) -> int:
    if started_by_torchrun():
        ranks = int(os.environ["WORLD_SIZE"])
        if asked not in (None, ranks):
            raise InputError(f"--ranks is {asked}, but torchrun started {ranks}. Leave --ranks out.")
        here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    else:
        default = torch.cuda.device_count() if device == "cuda" else min(os.cpu_count() or 1, 2)
        ranks = here = asked or max(default, tensor_parallel)
    try:
        check_ranks(here, device)
    except ValueError as error:
        raise InputError(str(error)) from None
    return ranks


def _prepare_batches(request: Request, source: ModelSource, size: int, path: Path) -> Batches:
    longest = source.longest_sequence
    if longest and (request.sequence_length or 0) > longest:
        raise InputError(f"This model takes at most {longest} tokens at a time. Lower --sequence-length.")
    count, largest = write_tokens(read_text(request.data), source.tokenizer, path)
    if count < 2:
        raise InputError(f"{request.data} is too short to predict one token from another. Give --data more text.")
    if largest >= source.vocabulary_size:
        raise InputError(
            f"The tokenizer gives token {largest}, but the model has only {source.vocabulary_size}. "
            "Save the model with its own tokenizer."
        )
    length = min(request.sequence_length or DEFAULT_SEQUENCE_LENGTH, longest or count, count)
    return Batches(path, count, length, size, request.seed)
