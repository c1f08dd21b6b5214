"""Cross-entropy on logits that are split by class, without putting them together."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode

from shardwise import _torch
from shardwise.layout import chunk_ranges
from shardwise.tensor_parallel.converting import WHOLE, convert
from shardwise.tensor_parallel.group import TensorGroup, group_for

LABEL = "loss_parallel"


def loss_parallel() -> AbstractContextManager:
    """Inside this, `cross_entropy` and `CrossEntropyLoss` take logits that are a DTensor split by class.

    The ranks exchange two numbers per token. The loss is a replicated DTensor. With label smoothing, class
    probabilities as targets or `nll_loss`, the result is right too, but the logits are gathered.
    """
    return _LossParallel()


class _LossParallel(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if (function is F.cross_entropy or function is F.nll_loss) and isinstance(args[0], DTensor):
            return _loss(function, *args, **kwargs or {})
        return function(*args, **kwargs or {})


@_torch.never_compile
def _loss(function: Callable[..., Tensor], logits: DTensor, target: Tensor, **options: Any) -> Tensor:
    if logits.device_mesh.ndim != 1:
        raise ValueError(f"loss_parallel takes logits on a 1D mesh, but they are on {logits.device_mesh}.")
    group, dim = group_for(logits.device_mesh), min(1, logits.ndim - 1)

    def whole(value: Any) -> Any:
        return convert(group, value, WHOLE, WHOLE, LABEL) if isinstance(value, Tensor) else value

    target, options = whole(target), {name: whole(value) for name, value in options.items()}
    is_unusual = options.get("label_smoothing") or options["size_average"] is not None or options["reduce"] is not None
    if function is F.nll_loss or is_unusual or target.is_floating_point() or logits.placements != (Shard(dim),):
        loss = function(whole(logits), target, **options)
    else:
        local = convert(group, logits, dim, dim, LABEL).movedim(dim, -1)
        loss = _split_cross_entropy(group, local, logits.size(dim), target, options)
    return convert(group, loss, WHOLE, WHOLE, LABEL, wraps=True)


def _split_cross_entropy(group: TensorGroup, local: Tensor, classes: int, target: Tensor, options: dict) -> Tensor:
    reduction, by_class = options["reduction"], options["weight"]
    if target.shape != local.shape[:-1]:
        raise ValueError(f"The logits are for targets of shape {tuple(local.shape[:-1])}, not {tuple(target.shape)}.")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    counts = target != options["ignore_index"]
    target = target.long().where(counts, 0)
    by_class = torch.ones(classes, device=local.device) if by_class is None else by_class
    weights = by_class.index_select(0, target.flatten()).view_as(target) * counts  # raises for an unknown class
    losses = _NegativeLogLikelihood.apply(local, target, chunk_ranges(classes, group.size)[group.rank], group)
    losses = losses.where(counts, 0) * weights
    loss = losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / weights.sum()
    return loss if torch.is_autocast_enabled(local.device.type) else loss.to(local.dtype)


class _NegativeLogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, target: Tensor, classes: range, group: TensorGroup) -> Tensor:
        precise = local.to(torch.promote_types(local.dtype, torch.float32))
        is_mine = (target >= classes.start) & (target < classes.stop)
        place = (target - classes.start).where(is_mine, 0).unsqueeze(-1)
        picked = precise.gather(-1, place).squeeze(-1).where(is_mine, 0) if classes else precise.sum(-1)
        pairs = torch.stack([precise.logsumexp(-1), picked])[None]
        if group.size > 1:
            pairs = group.exchange.all_gather(pairs, 0, [1] * group.size, LABEL)
        total = pairs[:, 0].logsumexp(0)
        ctx.save_for_backward(local, total, place, is_mine)
        return total - pairs[:, 1].sum(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        local, total, place, is_mine = ctx.saved_tensors
        result = (local - total.unsqueeze(-1)).exp_()
        if local.size(-1):
            result.scatter_add_(-1, place, -is_mine.to(result.dtype).unsqueeze(-1))
        return result.mul_(gradient.unsqueeze(-1)).to(local.dtype), None, None, None
