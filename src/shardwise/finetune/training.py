"""One rank's steps and evaluations."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardwise.finetune.data.batches import IGNORED, Batch, Batches
from shardwise.finetune.data.rows import Rows
from shardwise.finetune.job import Job
from shardwise.finetune.speed import sped_up
from shardwise.optim import AdamW, clip_grad_norm_


@dataclass(frozen=True)
class Share:
    """This rank's part of a batch, on its device. Shapes are the same at every step, so a graph can replay it."""

    parts: list[Tensor]
    weight: Tensor  # of a token's loss, such that the mean over ranks is the mean over all the batch's tokens
    batch_tokens: int


class Trainer:
    def __init__(self, job: Job, model: Any) -> None:
        self._job, self.model = job, model
        self.trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        decay, weights = job.request.weight_decay, list(self.trained.values())
        groups = [
            {"params": [weight for weight in weights if not decay or weight.ndim > 1], "weight_decay": decay},
            {"params": [weight for weight in weights if decay and weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = AdamW([group for group in groups if group["params"]], lr=job.schedule.peak)
        self.parameter_count = sum(weight.numel() for weight in model.parameters())
        self.update = sped_up(_update, job, self.parameter_count)

    @property
    def state(self) -> dict[str, Any]:
        """For checkpoints. Frozen weights come from the model's own files."""
        return {"model": self.trained if self._job.lora else self.model, "optim": self.optimizer}

    def shares_after(self, steps: int) -> Iterator[Share]:
        return map(self._share_of, self._job.batches.after(steps))

    def step(self, number: int, share: Share) -> tuple[Tensor, Tensor]:
        """This rank's part of the loss, which sums over ranks, and the gradient's norm. Neither has been waited for."""
        job = self._job
        for group in self.optimizer.param_groups:
            group["lr"] = job.schedule.rate(number)
        largest_norm = job.request.max_gradient_norm or torch.inf
        loss, norm = self.update(self.model, self.optimizer, share.parts, share.weight, largest_norm)
        return loss / job.ranks, norm

    @torch.no_grad()
    def evaluate(self, rows: Rows) -> float:
        """The mean loss of all the rows' predicted tokens."""
        job, count = self._job, 0
        total = torch.zeros((), dtype=torch.float64, device=job.device)
        for batch in Batches(rows, job.batch_size, seed=0).in_order():
            count += batch.predicted_count
            for part in self._share_of(batch).parts:
                total += _summed_loss(self.model, part)
        dist.all_reduce(total)
        return total.item() / count / job.request.tensor_parallel

    def _share_of(self, batch: Batch) -> Share:
        job = self._job
        mine = batch.split(job.replicas)[dist.get_rank() // job.request.tensor_parallel]
        # Without positions, attention can take its quicker, purely causal path.
        arrays = (part.arrays()[: 2 + job.dataset.is_packed] for part in mine.split(job.micro_batches))
        parts = [self._sent(torch.from_numpy(array)) for array in arrays]
        return Share(parts, self._sent(torch.tensor(job.replicas / max(batch.predicted_count, 1))), batch.token_count)

    def _sent(self, tensor: Tensor) -> Tensor:
        device = self._job.device
        return tensor if device == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _summed_loss(model: Any, part: Tensor) -> Tensor:
    """Padding needs no mask: it comes after the tokens, which cannot see it."""
    tokens, targets, *positions = part.unbind()
    packing = {"position_ids": positions[0]} if positions else {}
    logits = model(input_ids=tokens, use_cache=False, **packing).logits.float()
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum")


def _update(
    model: Any, optimizer: AdamW, parts: list[Tensor], weight: Tensor, largest_norm: float
) -> tuple[Tensor, Tensor]:
    total = torch.zeros_like(weight)
    for part in parts:
        loss = _summed_loss(model, part) * weight
        loss.backward()
        total = total + loss.detach()
    norm = clip_grad_norm_(model.parameters(), largest_norm)
    optimizer.step()
    optimizer.zero_grad()
    return total, norm
