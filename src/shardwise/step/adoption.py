"""Making a live model and its optimizer data-parallel, in place."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import _torch
from shardwise.auto import auto_shard
from shardwise.checkpoint.optimizer_state import fitted_state
from shardwise.checkpoint.values import placed_like
from shardwise.containers import map_tensors
from shardwise.engine.replication import replicate
from shardwise.engine.sharding import fully_shard
from shardwise.engine.unit import Unit, unit_of
from shardwise.step.subjects import outermost

MODES: dict[str, Any] = {"replicate": replicate, "fully_shard": auto_shard}


class DataParallel:
    """How `compile` spreads a single-device step over all ranks, each of which passes its own batch.

    Args:
        parallel_mode: "replicate" keeps the whole model on every rank; "fully_shard" shards it as `auto_shard` does.
        input_batch_dim: The inputs' batch dimension. Inputs are never split, so any value gives the right result.
        options: For `replicate` or `fully_shard`, such as `mp_policy`.
    """

    def __init__(self, parallel_mode: str = "replicate", *, input_batch_dim: int = 0, **options: Any) -> None:
        if parallel_mode not in MODES:
            raise ValueError(f"The mode must be one of {list(MODES)}, but is {parallel_mode!r}.")
        if type(input_batch_dim) is not int:
            raise TypeError(f"input_batch_dim must be a whole number, but is {input_batch_dim!r}.")
        takers: list[Any] = [replicate] if parallel_mode == "replicate" else [auto_shard, fully_shard]
        if unknown := options.keys() - {name for taker in takers for name in inspect.signature(taker).parameters}:
            raise TypeError(f"The {parallel_mode} mode has no option {sorted(unknown)}.")
        self.parallel_mode, self.input_batch_dim, self.options = parallel_mode, input_batch_dim, options


def adopt(found: Sequence[nn.Module | Optimizer], mode: DataParallel) -> None:
    """Distribute each model that an optimizer trains, unless an earlier call or the user has."""
    optimizers = [item for item in found if isinstance(item, Optimizer)]
    trained = {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    models = [model for model in outermost(found) if trained.intersection(model.parameters())]
    owned = {parameter for model in models for parameter in model.parameters()}
    if not optimizers or not trained <= owned:
        lacks = "a module that holds each of the optimizer's parameters" if optimizers else "an optimizer"
        raise ValueError(f"With a parallel_mode, the step needs {lacks}. Pass the model and optimizer as arguments.")
    for model in models:
        if not any(map(unit_of, model.modules())):
            adopt_model(model, optimizers, mode)


def adopt_model(model: nn.Module, optimizers: Sequence[Optimizer], mode: DataParallel) -> None:
    originals: dict[str, Tensor] = dict(model.named_parameters())
    names = {parameter: name for name, parameter in originals.items()}
    MODES[mode.parallel_mode](model, **mode.options)
    successors: dict[Tensor, Tensor] = {
        originals[name]: new for name, new in model.named_parameters() if new is not originals[name]
    }
    _carry_gradients(successors, next(filter(None, map(unit_of, model.modules()))))
    for optimizer in optimizers:
        move_optimizer(optimizer, successors, names)
    for old, new in successors.items():
        _supersede(old, new)


def move_optimizer(optimizer: Optimizer, successors: dict[Tensor, Tensor], names: dict[Tensor, str]) -> None:
    for group in optimizer.param_groups:
        for old in group["params"]:
            if old in successors and (entry := optimizer.state.pop(old, None)):
                optimizer.state[successors[old]] = fitted_state(entry, names[old], successors[old], optimizer, group)
        group["params"][:] = [successors.get(parameter, parameter) for parameter in group["params"]]


def _carry_gradients(successors: dict[Tensor, Tensor], unit: Unit) -> None:
    """Gradients that are waiting for a step become their mean over ranks."""
    groups = [] if _torch.backend_name(unit.mesh.groups[0], unit.device) == "fake" else unit.mesh.groups
    counts = torch.tensor([old.grad is not None for old in successors], dtype=torch.int32, device=unit.device)
    for group in groups:
        dist.all_reduce(counts, group=group)
    for (old, new), count in zip(successors.items(), counts.tolist(), strict=True):
        if count:
            total = (torch.zeros_like(old) if old.grad is None else old.grad.to_dense()).to(unit.device).contiguous()
            total = total / len(unit.mesh.ranks)
            for group in groups:
                dist.all_reduce(total, group=group)
            new.grad, old.grad = torch.empty_like(new).copy_(placed_like(total, new)), None


class Superseded(nn.Parameter):
    """An adopted model's old parameter. It stands for the new one, so that the user's own lists stay right."""

    successor: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(present_form, (args, kwargs or {}))
        return function(*args, **kwargs)


def present_form(tensor: Tensor) -> Tensor:
    return tensor.successor if type(tensor) is Superseded else tensor


def _supersede(old: Any, new: Tensor) -> None:
    for hook in (_torch.gradient_hooks(old) or {}).values():
        new.register_hook(hook)
    for hook in (_torch.post_accumulate_hooks(old) or {}).values():
        new.register_post_accumulate_grad_hook(hook)
    if type(old) is nn.Parameter:
        old.data = old.data.new_empty(0)
        vars(old)["successor"], old.__class__ = new, Superseded
