"""Sharding a model that a library hands over."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise import _torch
from shardwise.checkpoint.names import plain_name
from shardwise.engine.broadcast import broadcast_if_alike
from shardwise.engine.unit import Unit, unit_of
from shardwise.mesh import DataMesh, default_mesh, job_table
from shardwise.step.adoption import DataParallel, adopt_model

_OPTIONS_ATTRIBUTE = "_shardwise_sharding"
_NEEDS_DATA_PARALLELISM = (
    "Every rank gets its own batches here, so the model must be sharded over all ranks, with no tensor parallelism."
)


class Sharding:
    """The user's options for `auto_shard`."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self.options = dict(options or {})
        DataParallel("fully_shard", **self.options)  # refuses unknown ones before a model is built
        if self.options.get("tensor_parallel", 1) != 1:
            raise ValueError(f"{_NEEDS_DATA_PARALLELISM} Leave tensor_parallel out, or write the loop yourself.")

    def apply(self, model: nn.Module, device_type: str, optimizers: Sequence[Optimizer] = ()) -> None:
        """Shard what is not sharded yet. As under DDP, that starts from rank 0's values."""
        if any(map(_torch.is_distributed_by_pytorch, model.modules())):
            raise ValueError(f"This {type(model).__name__} is distributed by PyTorch. Pass the plain model instead.")
        _check_data_parallel(model)
        has_root = _root_of(model) is not None
        is_sharded = has_root or {isinstance(parameter, DTensor) for parameter in model.parameters()} == {True}
        if is_sharded and self.options and self.options != vars(model).get(_OPTIONS_ATTRIBUTE):
            raise ValueError(
                f"This {type(model).__name__} is already sharded, so {sorted(self.options)} would have no effect. "
                "Give them where it is sharded."
            )
        if has_root:
            return
        everyone = default_mesh(device_type)
        job_table().setdefault("device type", device_type)  # the library may have started the group, for the CPU
        named = itertools.chain(model.named_parameters(), model.named_buffers())
        broadcast_if_alike([(n, t) for n, t in named if not isinstance(t, DTensor)], DataMesh(everyone, shards=False))
        mesh = everyone if self.options.get("mesh") is None else self.options["mesh"]
        adopt_model(model, optimizers, DataParallel("fully_shard", **{**self.options, "mesh": mesh}))
        vars(model)[_OPTIONS_ATTRIBUTE] = self.options
        _check_data_parallel(model)


@contextlib.contextmanager
def gradient_sync(model: nn.Module, enabled: bool) -> Iterator[None]:
    before = {unit: unit.options.reduces for unit in _units(model)}
    for unit in before:
        unit.options.reduces = enabled
    try:
        yield
    finally:
        for unit, reduces in before.items():
            unit.options.reduces = reduces


def _units(model: nn.Module) -> Iterator[Unit]:
    return filter(None, map(unit_of, model.modules()))


def _root_of(model: nn.Module) -> Unit | None:
    """Also through `torch.compile` and the wrapper class."""
    inner = [child for name, child in model.named_children() if not plain_name(model, name)]
    return unit_of(model) or (_root_of(inner[0]) if inner else None)


def _check_data_parallel(model: nn.Module) -> None:
    managed = [parameter for unit in _units(model) for parameter in unit.parameters]
    size = dist.get_world_size() if managed else 0
    whole = {id(p.sharded) for p in managed if not p.is_split and len(p.mesh.ranks) == size}
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) and id(parameter) not in whole:
            raise ValueError(f"{_NEEDS_DATA_PARALLELISM} But '{name}' is on {parameter.device_mesh}.")
