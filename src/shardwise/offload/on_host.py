"""`CPUOffloadPolicy`: shards, gradients and optimizer state are CPU tensors."""

from typing import Any

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.offload.gpu import Gpu
from shardwise.offload.measured import with_norm
from shardwise.offload.offloading import Offloading
from shardwise.offload.pinned import lease_of
from shardwise.transport.base import Supply


class OnHost(Offloading):
    def __init__(self, gpu: Gpu, pins: bool) -> None:
        super().__init__(torch.device("cpu"), gpu)
        self._pins, self.supply = pins, Supply(list, gpu.inward)

    def holds(self, shard: Tensor) -> bool:
        return self._pins and shard.is_cpu and lease_of(shard) is not None

    def settle(self, shard: Tensor) -> Tensor:
        if shard.is_cpu and (not self._pins or not shard.numel() or lease_of(shard)):
            return shard
        return self._empty_like(shard).copy_(shard)

    def place_state(self, state: Tensor) -> Tensor:
        return self.settle(state)

    def keep_gradients(self, parameters: list[Any], shards: list[Tensor]) -> None:
        kept, norms = list(map(self._empty_like, shards)), self._empty_like(shards[0].new_empty(len(shards)))
        self.gpu.outward.queue(lambda: norms.copy_(torch.stack(_torch.foreach_norm(shards)), non_blocking=True))
        self.send_gradients(kept, shards, adds=False)
        super().keep_gradients(parameters, kept)
        if norms.dtype in (torch.float32, torch.float64):  # a narrower norm would be too coarse to clip by
            for parameter, norm in zip(parameters, norms.unbind(), strict=True):
                with_norm(parameter.sharded.grad, norm)

    def add_gradients(self, totals: list[Tensor], terms: list[Tensor]) -> None:
        self.send_gradients(totals, terms, adds=True)

    def flush(self) -> None:
        """The CPU may now read the gradients and change the shards, so all copies must be over."""
        super().flush()
        self.gpu.synchronize()

    def end_call(self, is_backward: bool) -> None:
        self.flush()

    def _empty_like(self, tensor: Tensor) -> Tensor:
        if not self._pins or not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if (lease := self.pool.lease(tensor.nbytes)) is None:
            raise self.host_is_full()
        return lease.on_host(tensor)
