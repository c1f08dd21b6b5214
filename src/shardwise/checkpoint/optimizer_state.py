"""An optimizer's state keyed by its parameters' plain names, instead of by their positions."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import _torch
from shardwise.checkpoint.names import listed, parameter_names
from shardwise.checkpoint.values import fetch_all, is_alias, placed_like
from shardwise.offload import placed_beside
from shardwise.parts import copy_to

State = dict[str, Any]  # with the keys "state" and "param_groups"


def names_in(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """The names of each group's parameters."""
    names = parameter_names(model)
    if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError(
            "The optimizer holds a parameter that is not the model's. Make the optimizer after sharding the model."
        )
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def rekeyed(state: Mapping[str, Any], keys: Mapping[Any, Any]) -> State:
    """With other keys for the parameters. Keys that are not in `keys` stay."""
    return {
        **state,
        "state": {keys.get(key, key): entry for key, entry in state["state"].items()},
        "param_groups": [{**g, "params": [keys.get(key, key) for key in g["params"]]} for g in state["param_groups"]],
    }


def read_optimizer(
    model: nn.Module, optimizer: Optimizer, raw: Mapping[str, Any] | None = None, fills: bool = True
) -> State:
    """With `fills`, a parameter that has not been stepped yet gets the state that it would start from."""
    groups = names_in(model, optimizer)
    state = rekeyed(raw or optimizer.state_dict(), dict(enumerate(name for names in groups for name in names)))
    entries = {}
    for names, group in zip(groups, optimizer.param_groups, strict=True):
        for name, parameter in zip(names, group["params"], strict=True):
            entry = state["state"].get(name) or (
                fills and parameter.requires_grad and first_state(optimizer, group, parameter)
            )
            if entry:
                entries[name] = dict(entry)
    return {**state, "state": entries}


def loadable(
    model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any], strict: bool, fetch: Callable = lambda v: v
) -> State:
    """`state` in the form that the optimizer's `load_state_dict` takes, with this rank's parts of its tensors."""
    groups = names_in(model, optimizer)
    order = [name for names in groups for name in names]
    state = rekeyed(state, dict(enumerate(order))) if "param_groups" in state else unflattened(state, order)
    saved_groups = {name: group for group in state["param_groups"] for name in group["params"]}
    trained = (p.requires_grad for group in optimizer.param_groups for p in group["params"])
    if strict and (
        missing := [n for n, trains in zip(order, trained, strict=True) if trains and n not in saved_groups]
    ):
        raise RuntimeError(
            f"The optimizer's state dict lacks {listed(missing)}. "
            "To load the names that match, pass StateDictOptions(strict=False)."
        )
    result: State = {"state": {}, "param_groups": []}
    for names, group in zip(groups, optimizer.param_groups, strict=True):
        saved: State = next((saved_groups[name] for name in names if name in saved_groups), {})
        settings = {key: fetch_all(value, fetch) for key, value in saved.items() if key != "param_names"}
        result["param_groups"].append({**group, **settings, "params": names})
        for name, parameter in zip(names, group["params"], strict=True):
            if name in state["state"]:
                entry = {key: fetch_all(value, fetch) for key, value in state["state"][name].items()}
                result["state"][name] = fitted_state(entry, name, parameter, optimizer, group)
            elif name not in saved_groups and optimizer.state.get(parameter):
                result["state"][name] = optimizer.state[parameter]
    return rekeyed(result, {name: index for index, name in enumerate(order)})


def load_into(optimizer: Optimizer, state: State) -> None:
    """Load what `loadable` gave. PyTorch searches the groups for each tensor, which in lists takes quadratic time."""
    groups, end = [], 0
    for group in state["param_groups"]:
        groups.append({**group, "params": range(end, end := end + len(group["params"]))})
    optimizer.load_state_dict({**state, "param_groups": groups})


def flattened(state: State) -> State:
    flat = {f"state.{name}.{key}": value for name, entry in state["state"].items() for key, value in entry.items()}
    for group in state["param_groups"]:
        settings = [(key, value) for key, value in group.items() if key != "params"]
        flat.update({f"param_groups.{name}.{key}": value for name in group["params"] for key, value in settings})
    return flat


def unflattened(flat: Mapping[str, Any], names: Sequence[str]) -> State:
    sections: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for path, value in flat.items():
        section, _, rest = path.partition(".")
        name, _, key = rest.rpartition(".")
        sections[section][name][key] = value
    settings = sections["param_groups"]
    groups = [{**settings[name], "params": [name]} for name in names if name in settings]
    return {"state": dict(sections["state"]), "param_groups": groups}


def first_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """The state that the optimizer makes for a parameter, before its first update.

    No optimizer says what that is, so a twin steps a copy of the parameter, and the first values are kept.
    """
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam) or _torch.local_of(parameter).is_meta:
        return {}  # these need a closure or a sparse gradient
    stand_in = parameter.detach().clone().requires_grad_()
    stand_in.grad = torch.zeros_like(stand_in)
    twin: Any = object.__new__(type(optimizer))
    hooks: dict[str, Any] = {key: OrderedDict() for key in vars(optimizer) if key.endswith("_hooks")}
    settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
    settings.update({"weight_decay": 0.0} if "weight_decay" in group else {}, params=[stand_in])
    vars(twin).update(vars(optimizer), **hooks, state=defaultdict(_FirstValues), param_groups=[settings], skipper=None)
    type(optimizer).step(twin)
    first = twin.state[stand_in].first
    return {
        key: placed_beside(value, parameter) if isinstance(value, Tensor) else value for key, value in first.items()
    }


class _FirstValues(dict):
    def __init__(self) -> None:
        self.first: dict[str, Any] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self.first:
            self.first[key] = value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        super().__setitem__(key, value)


def fitted_state(
    entry: dict[str, Any], name: str, parameter: Tensor, optimizer: Optimizer, group: Any
) -> dict[str, Any]:
    """One parameter's state, spread as the parameter is. Copies, so that the source stays as it is."""
    fitted, pattern, live = dict(entry), None, optimizer.state.get(parameter) or {}
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            continue
        if is_alias(value, live.get(key)):  # as after a load into what `get_state_dict` gave
            fitted[key] = live[key]
            continue
        target: Any = value if key == "step" or (parameter.ndim and not value.ndim) else parameter
        if target.shape != value.shape:  # such as a factored moment
            pattern = pattern or live or first_state(optimizer, group, parameter)
            if (target := pattern.get(key, value)).shape != value.shape:
                raise RuntimeError(f"'{key}' of '{name}' has the shape {value.shape}, but {target.shape} is needed.")
        value = placed_like(value, target)
        on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
        device = "cpu" if on_host else _torch.local_of(parameter).device
        fitted[key] = placed_beside(copy_to(value, device), parameter)
    return fitted
