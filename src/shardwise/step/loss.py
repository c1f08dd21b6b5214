"""Compiling the cross-entropy of a captured step. With a large vocabulary it is the most work outside the blocks."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise import _compiler, _torch

SMALLEST_NUMEL = 1 << 20


class CompiledLoss(TorchFunctionMode):
    """A mode slows each PyTorch call on the host, so this serves only where replays will skip the host."""

    def __init__(self) -> None:
        super().__init__()
        self._widened: tuple[weakref.ref, Tensor, int] | None = None  # the last logits made fp32, and their source

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is F.cross_entropy and _is_large(args[0]):
            return _compiled()(self._narrow_source(args[0]), args[0].dtype, *args[1:], **kwargs or {})
        result = function(*args, **kwargs or {})
        if (function is Tensor.float or function is Tensor.to) and _is_large(result) and _is_widening(args[0], result):
            self._widened = weakref.ref(result), args[0], _torch.version_of(args[0])
        return result

    def _narrow_source(self, logits: Tensor) -> Tensor:
        """Reading the logits from before they were widened halves the memory that both directions pass over."""
        widened, self._widened = self._widened, None
        if widened is None or (wide := widened[0]()) is None or _torch.version_of(widened[1]) != widened[2]:
            return logits
        is_same = (wide is logits or wide is _torch.view_base(logits)) and _torch.fills_storage(logits)
        is_watched = any(_torch.gradient_hooks(tensor) or tensor.retains_grad for tensor in (wide, logits))
        return widened[1].view(logits.shape) if is_same and not is_watched and not _torch.version_of(wide) else logits


def outside_the_mode(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Compiled code would be compiled again under a mode."""
    with _compiler.without_mode(CompiledLoss):
        return call(*args, **kwargs)


def _is_large(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.requires_grad and tensor.numel() >= SMALLEST_NUMEL


def _is_widening(source: Tensor, result: Tensor) -> bool:
    is_alike = source.device == result.device and source.is_contiguous() and result.is_contiguous()
    return is_alike and source.dtype in (torch.bfloat16, torch.float16) and result.dtype == torch.float32


def _cross_entropy(logits: Tensor, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    return F.cross_entropy(logits.to(dtype), *args, **kwargs)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_cross_entropy)
