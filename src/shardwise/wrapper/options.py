"""The wrapper class's option objects. PyTorch's of the same names are accepted too."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from shardwise import _torch


class ShardingStrategy(Enum):
    """What is sharded, over which ranks, and whether weights stay gathered from forward to backward."""

    FULL_SHARD = auto()
    SHARD_GRAD_OP = auto()  # the same, but gathered weights stay from forward to backward
    NO_SHARD = auto()
    HYBRID_SHARD = auto()  # shard within each host, and replicate across hosts
    _HYBRID_SHARD_ZERO2 = auto()


class BackwardPrefetch(Enum):
    """PyTorch's two moments to gather the next unit in backward."""

    BACKWARD_PRE = auto()
    BACKWARD_POST = auto()


@dataclass
class CPUOffload:
    """Whether shards, gradients and optimizer state rest in host memory."""

    offload_params: bool = False


@dataclass
class MixedPrecision:
    """The types to compute in, to reduce in and to keep buffers in."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
    keep_low_precision_grads: bool = False
    cast_forward_inputs: bool = False
    cast_root_forward_inputs: bool = True
    _module_classes_to_ignore: Sequence[type[nn.Module]] = (_torch.BatchNorm,)


class StateDictType(Enum):
    """The form in which `state_dict` gives the weights."""

    FULL_STATE_DICT = auto()
    LOCAL_STATE_DICT = auto()  # the same as the sharded one
    SHARDED_STATE_DICT = auto()


class OptimStateKeyType(Enum):
    """How an optimizer's state dict names its parameters."""

    PARAM_NAME = auto()
    PARAM_ID = auto()


@dataclass
class StateDictConfig:
    """Options for the model's state dict."""

    offload_to_cpu: bool = False


@dataclass
class FullStateDictConfig(StateDictConfig):
    """For whole weights, on all ranks or only the first."""

    rank0_only: bool = False


@dataclass
class LocalStateDictConfig(StateDictConfig):
    """For `LOCAL_STATE_DICT`."""


@dataclass
class ShardedStateDictConfig(StateDictConfig):
    """For weights as DTensors."""

    _use_dtensor: bool = False  # the values are always DTensors


@dataclass
class OptimStateDictConfig:
    """Options for the optimizer's state dict."""

    offload_to_cpu: bool = True


@dataclass
class FullOptimStateDictConfig(OptimStateDictConfig):
    """For whole optimizer state, on all ranks or only the first."""

    rank0_only: bool = False


@dataclass
class LocalOptimStateDictConfig(OptimStateDictConfig):
    """For `LOCAL_STATE_DICT`."""

    offload_to_cpu: bool = False


@dataclass
class ShardedOptimStateDictConfig(OptimStateDictConfig):
    """For optimizer state as DTensors."""

    _use_dtensor: bool = False


@dataclass
class StateDictSettings:
    """A form of state dict, with its options for the model and the optimizer."""

    state_dict_type: StateDictType
    state_dict_config: StateDictConfig
    optim_state_dict_config: OptimStateDictConfig


_CONFIGS_BY_TYPE = {
    StateDictType.FULL_STATE_DICT: (FullStateDictConfig, FullOptimStateDictConfig),
    StateDictType.LOCAL_STATE_DICT: (LocalStateDictConfig, LocalOptimStateDictConfig),
    StateDictType.SHARDED_STATE_DICT: (ShardedStateDictConfig, ShardedOptimStateDictConfig),
}


def ours[Option](kind: type[Option], value: Any, argument: str) -> Option:
    """`value`, which may be PyTorch's object of the same name, as a `kind`. None gives the default."""
    own: Any = kind
    if value is None:
        return next(iter(own)) if issubclass(kind, Enum) else own()
    if kind.__name__ not in (base.__name__ for base in type(value).__mro__):
        raise TypeError(f"{argument} must be a {kind.__name__}, but is {value!r}.")
    return own[value.name] if issubclass(kind, Enum) else own(*(getattr(value, field.name) for field in fields(own)))


def state_dict_settings(kind: Any = None, config: Any = None, optim_config: Any = None) -> StateDictSettings:
    kind = ours(StateDictType, kind, "state_dict_type")
    for_model, for_optimizer = _CONFIGS_BY_TYPE[kind]
    return StateDictSettings(
        kind,
        ours(for_model, config, f"state_dict_config for {kind.name}"),
        ours(for_optimizer, optim_config, f"optim_state_dict_config for {kind.name}"),
    )
