"""Noticing that a forward has changed a gathered weight, which leaves its shards as they were."""

from collections.abc import Iterator
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise import _torch
from shardwise.engine.parameter import ManagedParameter
from shardwise.engine.unit import Unit
from shardwise.errors import ShardwiseError
from shardwise.mesh import is_capturing

FORWARDS_PER_CHECK = 100
FORWARDS_PER_COMPARISON = 500
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Fingerprints = dict[ManagedParameter, Tensor]


def fingerprints_if_due(unit: Unit) -> Fingerprints | None:
    """Comparing reads all the weights and waits for the device, so it is for few forwards.

    Each mode counts apart, since a layer may write only in training and an evaluation may come first.
    """
    mode = unit.modules[0].training, torch.is_grad_enabled()
    is_due = not unit.forwards[mode] % FORWARDS_PER_COMPARISON
    if is_due and is_capturing(unit.device):
        return None
    unit.forwards[mode] += 1
    return _fingerprints_of(unit) if is_due else None


def _fingerprints_of(unit: Unit) -> Fingerprints:
    """Of the gathered weights that are more than this rank's own. A write through `.data` leaves no other sign."""
    with _torch.without_dispatch_modes(), torch.no_grad():  # selective checkpointing counts the operators
        return {parameter: _fingerprint(full) for parameter, full in _copies_in(unit)}


def refuse_changed_values(unit: Unit, before: Fingerprints) -> None:
    if not (after := _fingerprints_of(unit)):
        return
    with _torch.without_dispatch_modes():
        differ = (torch.stack([*before.values()]) != torch.stack([*after.values()])).any(1).tolist()
    for parameter, differs in zip(after, differ, strict=True):
        if differs:
            _refuse(parameter)


def refuse_marked_weights(unit: Unit) -> None:
    """Those that have been given other memory, or rescaled by `max_norm`. Gathered tensors last, and so do the marks.

    A new version alone proves nothing: registering a parametrization, as PEFT does in a forward, makes one too.
    """
    copies = dict(_copies_in(unit))
    for bucket in unit.buckets:
        for parameter, tensor, full in zip(bucket.parameters, bucket.linked, bucket.weights.full, strict=False):
            is_moved = _torch.storage_id(_torch.local_of(tensor)) != _torch.storage_id(full)
            is_capped = any(isinstance(module, _TABLES) and module.max_norm for module, _ in parameter.sites)
            if is_moved or (is_capped and _torch.version_of(tensor) and parameter in copies):
                _refuse(parameter)


def _copies_in(unit: Unit) -> Iterator[tuple[ManagedParameter, Tensor]]:
    for bucket in unit.buckets:
        for parameter, full in zip(bucket.parameters, bucket.weights.full, strict=True):
            shard = _torch.local_of(parameter.sharded)
            if type(full) is Tensor and full.numel() and _torch.storage_id(full) != _torch.storage_id(shard):
                yield parameter, full


def _fingerprint(full: Tensor) -> Tensor:
    """By its bits, which is exact and lets a NaN equal itself. The sum wraps around, so alone it could miss a fill."""
    words = full.reshape(-1).view(_INTEGERS[min(full.itemsize, 8)])
    return torch.stack([words.sum(dtype=words.dtype), words.amin(), words.amax()]).long()


def _refuse(parameter: ManagedParameter) -> NoReturn:
    parameter.unit.forwards.clear()  # so that trying again raises again
    raise ShardwiseError(
        f"Rank {dist.get_rank()}: '{parameter.name}' was changed while it was gathered, so its shards "
        "would not get the change. Change it between steps, make it a buffer, or put it in ignored_params."
    )
