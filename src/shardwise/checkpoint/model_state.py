"""A model's state under its plain names."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.checkpoint.names import listed, plain_name, prefixes_of
from shardwise.checkpoint.values import StateDictOptions, fetch_all, placed_like
from shardwise.engine.claiming import managed_parameters_of
from shardwise.mesh import default_mesh, device_of
from shardwise.offload import Residence


def read_model(model: nn.Module, submodules: Collection[nn.Module] | None, options: StateDictOptions) -> dict[str, Any]:
    """The parameters and buffers themselves, not copies."""
    state = {plain_name(model, key): value for key, value in model.state_dict(keep_vars=True).items()}
    if options.ignore_frozen_params:
        state = {name: value for name, value in state.items() if not _is_frozen(value)}
    if not submodules:
        return state
    return {
        name if options.keep_submodule_prefixes else name.removeprefix(prefix): value
        for prefix in prefixes_of(model, submodules)
        for name, value in state.items()
        if name.startswith(prefix)
    }


def write_model(
    model: nn.Module, state: Mapping[str, Any], options: StateDictOptions, fetch: Callable = lambda v: v
) -> Any:
    """Checks names and shapes before it changes anything. Gives `load_state_dict`'s report."""
    current = model.state_dict(keep_vars=True)
    keys = {plain_name(model, key): key for key in current}
    optional = {name for name, key in keys.items() if options.ignore_frozen_params and _is_frozen(current[key])}
    missing = [name for name in keys if name not in state and name not in optional]
    unexpected = [name for name in state if name not in keys]
    if options.strict and (missing or unexpected):
        problems = [f"{verb} {listed(names)}" for verb, names in (("lacks", missing), ("has", unexpected)) if names]
        raise RuntimeError(
            f"The state dict does not fit the model: it {' and '.join(problems)}. "
            "To load the names that match, pass StateDictOptions(strict=False)."
        )
    targets = {name: current[keys[name]] for name in state if name in keys}
    for name, target in targets.items():
        if _has_shape(target) and (shape := getattr(state[name], "shape", None)) != target.shape:
            raise RuntimeError(f"'{name}' has the shape {shape} in the state dict, but {target.shape} in the model.")

    loaded: Any = OrderedDict()
    for name, target in targets.items():
        value = placed_like(fetch_all(state[name], fetch), target)
        # A part of a fetched tensor would keep all of it on the device.
        loaded[keys[name]] = value.to("cpu", copy=True) if options.broadcast_from_rank0 and _has_shape(value) else value
    _give_memory(model, [target for target in targets.values() if _has_shape(target) and target.is_meta])
    loaded.__dict__.update(vars(current))  # the modules' versions, so that none converts an old format
    report = model.load_state_dict(loaded, strict=False)
    return type(report)(missing, unexpected)


def _give_memory(model: nn.Module, tensors: list[Tensor]) -> None:
    """In place, so that ties and optimizers still hold."""
    if not tensors:
        return
    managed = (parameter for module in model.modules() for parameter in managed_parameters_of(module).values())
    homes = {id(parameter.sharded): parameter.unit.residence for parameter in managed}
    meshes = (parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor))
    device = device_of(next(meshes, None) or default_mesh())
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        home = homes.get(id(tensor)) or Residence(device)
        real = home.settle(torch.empty_like(_torch.local_of(tensor), device=home.device))
        if isinstance(tensor, DTensor):
            real = _torch.wrap(real, _torch.spec_of(tensor)).requires_grad_(tensor.requires_grad)
        elif isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        real.__dict__.update(tensor.__dict__)
        torch.utils.swap_tensors(tensor, real)


def _is_frozen(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
