"""The wrapper class's state dicts: their type and keys, and the optimizer helpers."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.checkpoint.names import parameter_names
from shardwise.checkpoint.optimizer_state import load_into, loadable, names_in, read_optimizer, rekeyed
from shardwise.checkpoint.values import exported, from_first_rank, placed_like
from shardwise.engine.unit import WRAPPED_ATTRIBUTE, Unit
from shardwise.wrapper.options import OptimStateKeyType, StateDictSettings, StateDictType, ours, state_dict_settings

State = dict[str, Any]


class WrapperState(nn.Module):
    """The part of `FullyShardedDataParallel` that saves and loads."""

    _unit: Unit
    _buffer_dtypes: dict[tuple[nn.Module, str], torch.dtype]

    def __init__(self) -> None:
        super().__init__()
        self._settings = state_dict_settings()
        self.register_load_state_dict_pre_hook(_before_loading)
        self.register_load_state_dict_post_hook(_after_loading)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """With the plain model's keys, and values of the chosen type. `keep_vars` gives the shards themselves."""
        given = {**dict(zip(("destination", "prefix", "keep_vars"), args, strict=False)), **kwargs}
        prefix, keeps_vars = given.get("prefix", ""), given.get("keep_vars", False)
        state, inner = super().state_dict(**{**given, "keep_vars": True}), f"{prefix}{WRAPPED_ATTRIBUTE}."
        keys = list(itertools.takewhile(lambda key: key.startswith(inner), reversed(state)))
        own = {prefix + key.removeprefix(inner): state.pop(key) for key in reversed(keys)}
        if not keeps_vars:
            wrappers = _wrappers(self)
            dtypes = {id(getattr(*site)): dtype for each in wrappers for site, dtype in each._buffer_dtypes.items()}
            own = {key: value.to(dtypes[id(value)]) if id(value) in dtypes else value for key, value in own.items()}
            own = _exported(own, self, self._settings.state_dict_config)
        state.update(own)
        return state

    @staticmethod
    def set_state_dict_type(
        module: nn.Module, state_dict_type: Any, state_dict_config: Any = None, optim_state_dict_config: Any = None
    ) -> StateDictSettings:
        """Choose what `state_dict` and `optim_state_dict` give. Returns the settings from before."""
        before = WrapperState.get_state_dict_type(module)
        settings = state_dict_settings(state_dict_type, state_dict_config, optim_state_dict_config)
        for wrapper in _wrappers(module):
            wrapper._settings = settings
        return before

    @staticmethod
    def get_state_dict_type(module: nn.Module) -> StateDictSettings:
        return _first_wrapper(module)._settings

    @staticmethod
    @contextmanager
    def state_dict_type(
        module: nn.Module, state_dict_type: Any, state_dict_config: Any = None, optim_state_dict_config: Any = None
    ) -> Iterator[None]:
        """`set_state_dict_type` for the length of a `with` block."""
        before = {wrapper: wrapper._settings for wrapper in _wrappers(module)}
        WrapperState.set_state_dict_type(module, state_dict_type, state_dict_config, optim_state_dict_config)
        try:
            yield
        finally:
            for wrapper, settings in before.items():
                wrapper._settings = settings

    # `group` and `optim_input` are not needed below: each DTensor knows its ranks, and each optimizer its parameters.

    @staticmethod
    def optim_state_dict(
        model: nn.Module, optim: Optimizer, optim_state_dict: State | None = None, group: Any = None
    ) -> State:
        """The optimizer's state by parameter name, of the model's state-dict type."""
        wrapper = _first_wrapper(model)
        state = read_optimizer(model, optim, optim_state_dict)
        return _exported(state, wrapper, wrapper._settings.optim_state_dict_config)

    @staticmethod
    def full_optim_state_dict(
        model: nn.Module, optim: Optimizer, optim_input: Any = None, rank0_only: bool = True, group: Any = None
    ) -> State:
        """The optimizer's state as whole tensors on the CPU."""
        keeps = not rank0_only or _is_first(_first_wrapper(model))
        return exported(read_optimizer(model, optim), whole=True, on_cpu=True, keeps=keeps)

    @staticmethod
    def sharded_optim_state_dict(model: nn.Module, optim: Optimizer, group: Any = None) -> State:
        """The optimizer's state as DTensors."""
        return exported(read_optimizer(model, optim), whole=False, on_cpu=False)

    @staticmethod
    def optim_state_dict_to_load(
        model: nn.Module,
        optim: Optimizer,
        optim_state_dict: State | None,
        is_named_optimizer: bool = False,
        load_directly: bool = False,
        group: Any = None,
    ) -> State:
        """What to give `optim.load_state_dict`, from any of the dicts above. With `rank0_only`, rank 0's counts."""
        config = _first_wrapper(model)._settings.optim_state_dict_config
        if is_named_optimizer:
            raise ValueError("is_named_optimizer is not supported. Use an ordinary optimizer.")
        ready = _loadable(model, optim, optim_state_dict, getattr(config, "rank0_only", False))
        if load_directly:
            load_into(optim, ready)
        return ready

    @staticmethod
    def shard_full_optim_state_dict(
        full_optim_state_dict: State, model: nn.Module, optim_input: Any = None, optim: Optimizer | None = None
    ) -> State:
        """What to give the optimizer's `load_state_dict`, from a full dict that every rank has."""
        return _loadable(model, optim or _stand_in(model, optim_input), full_optim_state_dict, False)

    @staticmethod
    def scatter_full_optim_state_dict(
        full_optim_state_dict: State | None,
        model: nn.Module,
        optim_input: Any = None,
        optim: Optimizer | None = None,
        group: Any = None,
    ) -> State:
        """What to give the optimizer's `load_state_dict`, from a full dict that only rank 0 has."""
        return _loadable(model, optim or _stand_in(model, optim_input), full_optim_state_dict, True)

    @staticmethod
    def flatten_sharded_optim_state_dict(sharded_optim_state_dict: State, model: nn.Module, optim: Optimizer) -> State:
        """What to give `optim.load_state_dict`, from `sharded_optim_state_dict`'s result."""
        return _loadable(model, optim, sharded_optim_state_dict, False)

    @staticmethod
    def rekey_optim_state_dict(
        optim_state_dict: State,
        optim_state_key_type: Any,
        model: nn.Module,
        optim_input: Any = None,
        optim: Optimizer | None = None,
    ) -> State:
        """The dict with parameters' names as keys, or their positions. The model may be a plain one."""
        order = [name for names in names_in(model, optim or _stand_in(model, optim_input)) for name in names]
        if ours(OptimStateKeyType, optim_state_key_type, "optim_state_key_type") is OptimStateKeyType.PARAM_NAME:
            return rekeyed(optim_state_dict, dict(enumerate(order)))
        return rekeyed(optim_state_dict, {name: index for index, name in enumerate(order)})


def _wrappers(module: nn.Module) -> list[WrapperState]:
    return [inner for inner in module.modules() if isinstance(inner, WrapperState)]


def _first_wrapper(module: nn.Module) -> WrapperState:
    if (first := next((inner for inner in module.modules() if isinstance(inner, WrapperState)), None)) is None:
        raise ValueError(
            f"This {type(module).__name__} holds no FullyShardedDataParallel of shardwise. "
            "For a model from fully_shard, use the functions in shardwise.checkpoint."
        )
    return first


def _is_first(wrapper: WrapperState) -> bool:
    mesh = wrapper._unit.mesh
    return mesh.is_first and not (mesh.copies and mesh.copies.get_local_rank())


def _exported(state: State, wrapper: WrapperState, config: Any) -> State:
    whole = wrapper._settings.state_dict_type is StateDictType.FULL_STATE_DICT
    keeps = not getattr(config, "rank0_only", False) or _is_first(wrapper)
    return exported(state, whole=whole, on_cpu=config.offload_to_cpu, keeps=keeps)


def _loadable(model: nn.Module, optimizer: Optimizer, state: State | None, from_first: bool) -> State:
    if not from_first:
        return loadable(model, optimizer, state or {}, strict=True)
    mesh = _first_wrapper(model)._unit.mesh
    if len(mesh.ranks) * (mesh.copies.size() if mesh.copies else 1) != dist.get_world_size():
        raise ValueError("Only a model on all ranks can load rank 0's dict. Give every rank the dict instead.")
    received, fetch = from_first_rank(state or {})
    return loadable(model, optimizer, received, True, fetch)


def _stand_in(model: nn.Module, parameters_or_groups: Any) -> Optimizer:
    """An optimizer that only lists parameters. It has no settings, so the saved ones all count."""
    given: list[Any] = list(parameter_names(model) if parameters_or_groups is None else parameters_or_groups)
    return _Listing([{"params": item["params"]} for item in given] if isinstance(given[0], dict) else given, {})


class _Listing(Optimizer):
    def step(self, closure: Any = None) -> Any:
        """Makes no state."""


def _before_loading(wrapper: Any, state: State, prefix: str, *_: Any) -> None:
    """Takes whole tensors or DTensors, whatever the state-dict type."""
    inner = f"{prefix}{WRAPPED_ATTRIBUTE}."
    for key in [key for key in state if key.startswith(prefix)]:
        name, value = key.removeprefix(prefix).removeprefix(f"{WRAPPED_ATTRIBUTE}."), state.pop(key)
        state[inner + name] = value
    for name, parameter in wrapper.module.named_parameters(remove_duplicate=False):
        if isinstance(value := state.get(inner + name), Tensor):
            state[inner + name] = placed_like(value, parameter)


def _after_loading(wrapper: Any, report: Any) -> None:
    for keys in report:
        keys[:] = [key.replace(f"{WRAPPED_ATTRIBUTE}.", "") for key in keys]
