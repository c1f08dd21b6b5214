"""Gradients whose norm the GPU took as they left it. Reading them again on the CPU would take a seventh of a step."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.containers import find_tensors

_NORM = "_shardwise_norm"


class _Measured(DTensor):
    """Any use could change the values, so any use turns it back into an ordinary DTensor."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for tensor in find_tensors([args, kwargs]):
            _forget_norm(tensor)
        return _torch.call_plainly(function, args, kwargs or {})


def with_norm(gradient: DTensor, norm: Tensor) -> None:
    gradient.__dict__[_NORM], gradient.__class__ = norm, _Measured


def local_or_norm(gradient: Tensor) -> Tensor:
    """A tensor with the 2-norm of this rank's part."""
    return gradient.__dict__[_NORM] if type(gradient) is _Measured else _torch.local_of(gradient)


def _forget_norm(tensor: Any) -> Tensor:
    if type(tensor) is _Measured:
        tensor.__class__ = DTensor  # type: ignore[assignment]
        del tensor.__dict__[_NORM]
    return tensor


setattr(_Measured, _torch.LOCAL_ATTRIBUTE, property(lambda gradient: _torch.local_of(_forget_norm(gradient))))
