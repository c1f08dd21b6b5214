"""The option objects that `fully_shard` takes. PyTorch's classes of the same names are accepted too."""

from dataclasses import dataclass, fields
from typing import Any

import torch

from shardwise.sizes import parse_bytes


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The types that a unit computes and reduces in. Shards and optimizer state keep their own type."""

    param_dtype: torch.dtype | None = None
    """The type of gathered parameters, and so of forward and backward. None keeps each parameter's own."""
    reduce_dtype: torch.dtype | None = None
    """The type in which gradients are summed over ranks and unsynchronized steps. As in PyTorch, None is the shards'
    type from torch 2.15 on, and `param_dtype` before."""
    output_dtype: torch.dtype | None = None
    """If set, floating-point outputs are cast to it."""
    cast_forward_inputs: bool = True
    """Whether floating-point inputs are cast to `param_dtype`."""


def own_precision(policy: Any) -> MixedPrecisionPolicy:
    """From our policy or PyTorch's."""
    if getattr(policy, "param_dtype_override_fn", None) is not None:
        raise NotImplementedError(
            "param_dtype_override_fn is not supported. Shard the modules that need another type first, with a policy "
            "of their own."
        )
    return MixedPrecisionPolicy(*(getattr(policy, field.name) for field in fields(MixedPrecisionPolicy)))


@dataclass(frozen=True)
class OffloadPolicy:
    """Keep shards on the device that computes."""


@dataclass(frozen=True)
class CPUOffloadPolicy(OffloadPolicy):
    """Keep shards, their gradients and so the optimizer on the CPU."""

    pin_memory: bool = True
    """Page-lock the shards for faster copies. Skipped when there is no accelerator."""


@dataclass(frozen=True)
class AutoOffloadPolicy(OffloadPolicy):
    """Keep on the GPU all the shards, gradients and optimizer state that fit, and the rest in host memory."""

    gpu_memory: int | str | None = None
    """The most that this rank's tensors may take, in bytes or such as "40GB". None means what is free."""

    def __post_init__(self) -> None:
        if self.gpu_memory is not None:
            parse_bytes(self.gpu_memory)

    @property
    def budget(self) -> int | None:
        return None if self.gpu_memory is None else parse_bytes(self.gpu_memory)


@dataclass(frozen=True)
class DataParallelMeshDims:
    """Which dimensions of a larger mesh shard and which replicate. Several names are flattened into one."""

    shard: str | tuple[str, ...] | None = None
    replicate: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if not self.shard and not self.replicate:
            raise ValueError("DataParallelMeshDims needs a name for `shard`, `replicate` or both.")
