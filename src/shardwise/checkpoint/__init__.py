"""Saving, loading, reading and setting the state of sharded models and their optimizers."""

from shardwise.checkpoint.converting import convert_from_pytorch
from shardwise.checkpoint.loading import load
from shardwise.checkpoint.saving import async_save, save
from shardwise.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from shardwise.checkpoint.stateful import PerRank, RandomState
from shardwise.checkpoint.values import StateDictOptions
from shardwise.errors import CheckpointError

__all__ = [
    "CheckpointError",
    "PerRank",
    "RandomState",
    "StateDictOptions",
    "async_save",
    "convert_from_pytorch",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "load",
    "save",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]
