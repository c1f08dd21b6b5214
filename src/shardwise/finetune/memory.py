"""Making a job fit in memory, by the planner's estimates."""

from dataclasses import dataclass
from typing import Any

import torch

from shardwise.errors import InputError
from shardwise.finetune.lora import Lora, blank_model
from shardwise.finetune.request import Request
from shardwise.host_memory import host_total, ranks_on_host, usable
from shardwise.mesh import started_by_torchrun
from shardwise.planning.footprint import measure_footprint
from shardwise.planning.plan import Footprint, Hardware, make_plan
from shardwise.sizes import shown_bytes

EFFICIENT_TOKENS = 2048  # a GPU is kept busy by this many, so smaller micro-batches are no longer free


@dataclass(frozen=True)
class Fit:
    micro_batch_size: int
    shard_ranks: int
    recomputes: bool
    offloads: bool = False

    @property
    def caution(self) -> tuple:
        return self.offloads, self.recomputes, -self.micro_batch_size, self.shard_ranks


def choose_fit(
    request: Request, config: Any, lora: Lora | None, precision: str, device: str, ranks: int, share: int, length: int
) -> Fit:
    """Raises if nothing makes the job fit."""
    ranks_here = ranks_on_host() if started_by_torchrun() else ranks
    if device == "cpu":
        return _fit_on_cpus(request, blank_model(config, lora), ranks, ranks_here, share)
    # By the GPUs' size and not by what is free, so that the same command always computes in the same way.
    sizes = (torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))
    hardware = Hardware(ranks, min(sizes), ranks_here, host_total())
    return fit_on_gpus(request, footprint_of(config, lora, precision), hardware, share, length)


def footprint_of(config: Any, lora: Lora | None, precision: str) -> Footprint:
    compute_dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    return measure_footprint(blank_model(config, lora), torch.float32, compute_dtype)


def fit_on_gpus(request: Request, model: Footprint, hardware: Hardware, share: int, length: int) -> Fit:
    """`share` is a rank's rows in a step. Cutting it up comes before recomputing and offloading, while it is free."""
    halves = sorted({-(-share // 2**count) for count in range(share.bit_length() + 1)}, reverse=True)
    checkpoints = {"on": True, "off": False}.get(request.activation_checkpointing)
    fits: list[Fit] = []
    for rows in [min(request.micro_batch_size, share)] if request.micro_batch_size else halves:
        try:
            plan = make_plan(model, hardware, rows * length, rows < share, checkpoints)
        except InputError:
            if not fits and (rows == 1 or request.micro_batch_size):
                raise
            continue
        shard_ranks = plan.shard_ranks if request.tensor_parallel == 1 else hardware.gpus
        fits.append(Fit(rows, shard_ranks, plan.checkpoints_activations, plan.needs_offload(hardware)))
    efficient = [fit for fit in fits if fit.micro_batch_size * length >= EFFICIENT_TOKENS]
    return min(efficient or fits[:1], key=lambda fit: fit.caution)


def _fit_on_cpus(request: Request, model: Any, ranks: int, ranks_here: int, share: int) -> Fit:
    """There is nowhere to offload to, so this only refuses a model that is sure not to fit."""
    values = sum(weight.numel() * (4 if weight.requires_grad else 1) for weight in model.parameters())
    if (needed := 4 * values * ranks_here // ranks) > (room := usable(host_total())):
        fixes = "more hosts or a smaller model" if request.uses_lora else "more hosts, a smaller model or --lora"
        raise InputError(
            f"This job cannot fit: weights, gradients and optimizer state take {shown_bytes(needed)} on each host, "
            f"which has room for {shown_bytes(room)}. Use {fixes}."
        )
    return Fit(request.micro_batch_size or share, ranks, request.activation_checkpointing == "on")
