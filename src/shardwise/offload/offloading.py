"""What both kinds of offload have: the check that a job fits, and gradients on their way to the host."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise import _torch
from shardwise.errors import ShardwiseError
from shardwise.host_memory import host_total, ranks_on_host, usable
from shardwise.offload.gpu import Gpu
from shardwise.offload.pinned import PinnedPool
from shardwise.offload.residence import Residence
from shardwise.sizes import shown_bytes

_live: "weakref.WeakSet[Offloading]" = weakref.WeakSet()
Row = tuple  # of AdamW: a local weight, its gradient, its two moments, amsgrad's third or None, and its step
MOST_PARCELS = 2  # buckets of gradients that may be leaving at once; each holds its GPU memory until it has left


class Offloading(Residence):
    offloads = True

    def __init__(self, device: torch.device, gpu: Gpu) -> None:
        super().__init__(device)
        self.gpu, self.pool = gpu, PinnedPool(gpu)
        self._weight_bytes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by unit
        self._parcels: deque[Callable[[], None]] = deque()
        self._has_trained = False
        _live.add(self)
        hooks = {register_optimizer_step_pre_hook: self.before_step, register_optimizer_step_post_hook: self.after_step}
        for register, method in hooks.items():
            weakref.finalize(self, register(partial(_call_if_alive, weakref.WeakMethod(method))).remove)

    @property
    def gpu_room(self) -> int:
        """For shards, gradients and optimizer state."""
        return 0

    def holds(self, shard: Tensor) -> bool:
        raise NotImplementedError

    def place_state(self, state: Tensor) -> Tensor:
        raise NotImplementedError

    def enroll(self, unit: Any) -> None:
        self._weight_bytes[unit] = _bytes_in(parameter.sharded for parameter in unit.parameters)
        self._check_fits(dict)

    def announce(self, inputs: Sequence[Tensor]) -> None:
        if not self._has_trained and torch.is_grad_enabled():
            self._check_fits(lambda: {"gradients": _bytes_in(self._trained())})
            self._has_trained = True

    def before_step(self, optimizer: Optimizer) -> None:
        if not optimizer.state:
            self.check_optimizer(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self.pool.trim()

    def update_stages(self, rows: list[Row]) -> Iterator[list[Row]]:
        yield rows

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Adam's state has a known size. Another's is checked as it is made."""
        if not isinstance(optimizer, torch.optim.Adam):
            return
        moments = {id(p): 2 + group["amsgrad"] for group in optimizer.param_groups for p in group["params"]}
        if state := sum(moments.get(id(shard), 0) * _bytes_in([shard]) for shard in self._trained()):
            self._check_fits(lambda: {"gradients": _bytes_in(self._trained()), "optimizer state": state})

    def flush(self) -> None:
        while self._parcels:
            self._parcels.popleft()()

    def send_gradients(self, totals: list[Tensor], terms: list[Tensor], adds: bool) -> None:
        """Copy or add `terms` to the host's `totals`, beside the arithmetic."""

        def send() -> None:
            for total, term in zip(totals, terms, strict=True):
                total.copy_(total.to(term.device, non_blocking=True) + term if adds else term, non_blocking=True)

        while len(self._parcels) >= MOST_PARCELS:
            self._parcels.popleft()()
        self._parcels.append(self.gpu.outward.queue(send))

    def host_is_full(self) -> ShardwiseError:
        return ShardwiseError(
            f"Rank {dist.get_rank()}: the host has no memory left to offload to, of its {shown_bytes(host_total())}. "
            "End other programs, use more hosts, or train fewer parameters, as with LoRA."
        )

    def _trained(self) -> Iterator[Tensor]:
        shards = (parameter.sharded for unit in list(self._weight_bytes) for parameter in unit.parameters)
        return (shard for shard in shards if shard.requires_grad)

    def _check_fits(self, others: Callable[[], dict[str, int]]) -> None:
        def needs() -> dict[str, int]:
            return {"weights": sum(self._weight_bytes.values()), **others()}

        on_host, on_gpu = usable(host_total()) // ranks_on_host(), self.gpu_room
        if sum(needs().values()) > on_host + on_gpu:
            gc.collect()  # an earlier model may be counted
            if (total := sum(needs().values())) > on_host + on_gpu:
                parts = ", ".join(f"{shown_bytes(size)} of {kind}" for kind, size in needs().items())
                other_policy = "" if on_gpu else "use AutoOffloadPolicy, which fills the GPU too, "
                raise ShardwiseError(
                    f"Rank {dist.get_rank()}: this job cannot fit in memory. Each rank needs {shown_bytes(total)} "
                    f"({parts}), but has {shown_bytes(on_gpu)} on its GPU and {shown_bytes(on_host)} on its host. "
                    f"To make it fit, {other_policy}shard over at least {total / (on_host + on_gpu):.2f} times as "
                    "many hosts, or train fewer parameters, as with LoRA."
                )


def placed_beside(state: Tensor, parameter: Tensor) -> Tensor:
    """New optimizer state of a parameter, kept as the parameter's offload policy says. Use it in place of `state`."""
    local, shard = _torch.local_of(state), _torch.local_of(parameter)
    if not _live or not local.ndim or not local.numel() or local.device != shard.device:
        return state
    placed = next((residence.place_state(local) for residence in list(_live) if residence.holds(shard)), local)
    if placed is local or local is state:
        return state if placed is local else placed
    return _torch.wrap(placed, _torch.spec_of(state))  # type: ignore[arg-type]


def update_stages(rows: list[Row]) -> Iterable[list[Row]]:
    """The rows in the order that suits their offload. Update each stage before asking for the next."""
    residence = next((each for each in list(_live) if each.holds(rows[0][0])), None) if rows and _live else None
    return residence.update_stages(rows) if residence else [rows]


def check_optimizer_fits(optimizer: Optimizer) -> None:
    for residence in list(_live):
        residence.check_optimizer(optimizer)


def _bytes_in(shards: Iterable[Any]) -> int:
    """The mean over ranks, so that all come to the same verdict."""
    return sum(shard.numel() * shard.dtype.itemsize // _torch.spec_of(shard).num_shards for shard in shards)


def _call_if_alive(method: weakref.WeakMethod, optimizer: Optimizer, *_: Any) -> None:
    if (bound := method()) is not None:
        bound(optimizer)
