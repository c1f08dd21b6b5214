"""Where a unit's shards and gradients rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.transport.base import Supply


class Residence:
    """On the device that computes. Subclasses offload."""

    offloads = False
    moves_shards = False  # their memory may change from one gather to the next
    supply: Supply | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def enroll(self, unit: Any) -> None:
        """Raises if its weights cannot fit."""

    def settle(self, shard: Tensor) -> Tensor:
        """A contiguous shard, as it should rest."""
        return shard

    def keep_gradients(self, parameters: list[Any], shards: list[Tensor]) -> None:
        """Make `shards` the gradients of parameters that have none. They may be read after `flush`."""
        for parameter, shard in zip(parameters, shards, strict=True):
            parameter.sharded.grad = _torch.wrap(shard, parameter.spec)

    def add_gradients(self, totals: list[Tensor], terms: list[Tensor]) -> None:
        _torch.foreach_add_(totals, terms)

    def flush(self) -> None:
        pass

    # The engine tells only those that offload how a root call goes.

    def announce(self, inputs: Sequence[Tensor]) -> None:
        """A forward is about to begin."""

    def reach_unit(self, in_backward: bool) -> None:
        pass

    def end_call(self, is_backward: bool) -> None:
        pass
