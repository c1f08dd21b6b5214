"""What every transport offers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Protocol

import torch
from torch import Tensor

from shardwise.layout import Layout
from shardwise.transport.lanes import Lane
from shardwise.transport.packing import Packing

Pending = Callable[[], list[Tensor]]  # call it once to wait for the result


class Route(IntEnum):
    """Ways to gather or reduce. All give the same values, and all ranks must take the same one."""

    FEW_COPIES = auto()  # the least work for the device
    FEW_CALLS = auto()  # the least work for the host
    FEW_NODES = auto()  # the least time in a CUDA graph
    NEARBY = auto()  # gather from what `free(keep_nearby=True)` kept on all ranks


@dataclass(frozen=True)
class Supply:
    """How to read shards that are offloaded."""

    locate: Callable[[Sequence[Tensor]], list[Tensor]]  # as CPU tensors, those that are in host memory now
    lane: Lane


@dataclass(frozen=True)
class WeightsSpec:
    """How a list of shards is put together for computing."""

    layouts: Sequence[Layout]
    dtype: torch.dtype
    device: torch.device
    nearby: int | None = None  # the size of the groups that keep a copy between forward and backward
    supply: Supply | None = None


class Weights(Protocol):
    """The full form of a list of shards."""

    full: list[Tensor]
    """Readable from `wait` until `free`. Autograd saves views of these, so their storage is never replaced."""
    needs_peers: bool
    """Whether all ranks must call `start` together."""

    def start(self, route: Route = Route.FEW_COPIES) -> None:
        """Begin to fill `full`."""

    def wait(self) -> None: ...

    def free(self, keep_nearby: bool = False) -> None: ...


class Transport(Protocol):
    """Moves weights and gradients within one group of ranks, which all make the same calls in the same order."""

    name: str
    rank: int
    size: int

    def bind(self, shards: Sequence[Tensor], spec: WeightsSpec) -> Weights:
        """Prepare to gather `shards`. Their memory may move, so bind again after replacing any."""

    def reduce(self, gradients: Sequence[Tensor], packing: Packing, scale: float, route: Route) -> Pending:
        """This rank's shards of the gradients' sums over ranks, times `scale`, in `packing.result_dtype`."""

    def all_reduce(self, tensors: Sequence[Tensor], packing: Packing, scale: float, route: Route) -> Pending:
        """The tensors' sums over ranks, times `scale`. `packing` describes them uncut."""
