"""The `get_` and `set_` functions, with the arguments of `torch.distributed.checkpoint.state_dict`'s.

All ranks call them. Names are the plain model's, and values are DTensors unless the options ask for whole tensors.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shardwise.checkpoint.model_state import read_model, write_model
from shardwise.checkpoint.optimizer_state import flattened, load_into, loadable, read_optimizer
from shardwise.checkpoint.values import StateDictOptions, exported, from_first_rank, read_options
from shardwise.garbage import collections_paused

Optimizers = Optimizer | Iterable[Optimizer]
Modules = Collection[nn.Module] | None
Options = StateDictOptions | None


def get_model_state_dict(model: nn.Module, *, submodules: Modules = None, options: Options = None) -> dict[str, Any]:
    """The model's parameters and buffers, or only those of `submodules`."""
    options = read_options(options)
    return _exported(read_model(model, submodules, options), options)


def get_optimizer_state_dict(
    model: nn.Module, optimizers: Optimizers, *, submodules: Modules = None, options: Options = None
) -> dict[str, Any]:
    """The optimizers' state and settings, by parameter name. The optimizers are not changed.

    A parameter that has not been stepped yet has the state that it will start from, at step 0.
    """
    options, states = read_options(options), [read_optimizer(model, each) for each in _listed(optimizers)]
    state: dict[str, Any] = {
        "state": {name: entry for state in states for name, entry in state["state"].items()},
        "param_groups": [group for state in states for group in state["param_groups"]],
    }
    if submodules:
        kept = read_model(model, submodules, StateDictOptions())
        state["state"] = {name: entry for name, entry in state["state"].items() if name in kept}
        state["param_groups"] = [{**g, "params": [n for n in g["params"] if n in kept]} for g in state["param_groups"]]
    return _exported(flattened(state) if options.flatten_optimizer_state_dict else state, options)


@collections_paused()
def get_state_dict(
    model: nn.Module, optimizers: Optimizers, *, submodules: Modules = None, options: Options = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's state dict and the optimizers'."""
    return (
        get_model_state_dict(model, submodules=submodules, options=options),
        get_optimizer_state_dict(model, optimizers, submodules=submodules, options=options),
    )


def set_model_state_dict(model: nn.Module, model_state_dict: Mapping[str, Any], *, options: Options = None) -> Any:
    """Load whole tensors or DTensors into the model; tensors on the meta device get memory first.

    Returns the `missing_keys` and `unexpected_keys`. If it raises, the model is unchanged.
    """
    options = read_options(options)
    state, fetch = _received(model_state_dict, options)
    return write_model(model, state, options, fetch)


def set_optimizer_state_dict(
    model: nn.Module, optimizers: Optimizers, optim_state_dict: Mapping[str, Any], *, options: Options = None
) -> None:
    """Load whole tensors or DTensors, and the settings, into the optimizers. If it raises, they are unchanged."""
    _prepare_optimizers(model, optimizers, optim_state_dict, read_options(options))()


@collections_paused()
def set_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    model_state_dict: Mapping[str, Any],
    optim_state_dict: Mapping[str, Any],
    options: Options = None,
) -> Any:
    """Load the model and the optimizers. Returns what `set_model_state_dict` does."""
    if any(parameter.is_meta for parameter in model.parameters()):  # the state must go where the weights will be
        report = set_model_state_dict(model, model_state_dict, options=options)
        set_optimizer_state_dict(model, optimizers, optim_state_dict, options=options)
        return report
    load_optimizers = _prepare_optimizers(model, optimizers, optim_state_dict, read_options(options))
    report = set_model_state_dict(model, model_state_dict, options=options)
    load_optimizers()
    return report


def _prepare_optimizers(
    model: nn.Module, optimizers: Optimizers, state: Mapping[str, Any], options: StateDictOptions
) -> Callable[[], None]:
    state, fetch = _received(state, options)
    pairs = [(each, loadable(model, each, state, options.strict, fetch)) for each in _listed(optimizers)]

    def load() -> None:
        for optimizer, ready in pairs:
            load_into(optimizer, ready)

    return load


def _listed(optimizers: Optimizers) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


def _exported(state: dict[str, Any], options: StateDictOptions) -> dict[str, Any]:
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    whole, on_cpu = options.full_state_dict, options.cpu_offload
    return exported(state, whole=whole, on_cpu=on_cpu, keeps=is_first or not (whole and on_cpu))


def _received(state: Mapping[str, Any], options: StateDictOptions) -> tuple[Mapping[str, Any], Callable]:
    if options.broadcast_from_rank0 and dist.is_initialized():
        return from_first_rank(dict(state or {}))
    return state, lambda value: value
