"""Tensors whose values are made only when they are needed, so that a model can pass through memory piece by piece."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.containers import find_tensors, map_tensors
from shardwise.errors import ShardwiseError

aten = torch.ops.aten
_REARRANGEMENTS = {aten._to_copy, aten._unsafe_view, aten.cat, aten.clone, aten.stack}


@dataclass(eq=False)
class _Call:
    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Any]:
        return find_tensors([self.args, self.kwargs])


class Deferred(Tensor):
    """Views, casts and joins of it are deferred too. Any other operation computes it, and it cannot be changed."""

    call: _Call
    position: int | None  # among the call's results, if it has several

    __torch_function__ = _torch.no_torch_function

    def __new__(cls, like: Tensor, device: torch.device, call: _Call, position: int | None = None) -> "Deferred":
        tensor = _torch.tensor_without_memory(cls, like, device)
        tensor.call, tensor.position = call, position
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Deferred({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        call = _Call(function, args, kwargs or {})
        if any(
            isinstance(tensor, cls) for tensor in find_tensors(_torch.written_arguments(function, args, call.kwargs))
        ):
            raise ShardwiseError("These weights have not been read yet, so change them after the model is sharded.")
        if function is aten.slice.Tensor and (uncast := _before_cast(args[0])) is not None:
            return function(uncast, *args[1:]).to(args[0].dtype)  # so that a rank reads only its own part
        if function in (aten.detach.default, aten.alias.default):
            return Deferred(args[0], args[0].device, args[0].call, args[0].position)
        is_rearrangement = function.is_view or function.overloadpacket in _REARRANGEMENTS
        if is_rearrangement and all(isinstance(tensor, cls) for tensor in call.inputs):
            return _results_of(call)
        return function(*map_tensors(computed, args), **map_tensors(computed, call.kwargs))


def deferred(
    make: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Tensor:
    like = torch.empty(tuple(shape), dtype=dtype, device="meta")
    return Deferred(like, torch.device(device), _Call(lambda: make().contiguous()))


def computed(tensor: Tensor) -> Tensor:
    return next(computed_in_turn([tensor])) if isinstance(tensor, Deferred) else tensor


def computed_in_turn(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """What several of them come from is computed once, and kept until its last use."""
    uses: Counter[_Call] = Counter()
    kept: dict[_Call, Any] = {}

    def count(tensor: Tensor) -> None:
        if isinstance(tensor, Deferred):
            uses[tensor.call] += 1
            if uses[tensor.call] == 1:
                map_tensors(lambda inner: count(inner) or inner, [tensor.call.args, tensor.call.kwargs])  # type: ignore[func-returns-value]

    def take(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Deferred):
            return tensor
        if (call := tensor.call) not in kept:
            kept[call] = call.function(*map_tensors(take, call.args), **map_tensors(take, call.kwargs))
        uses[call] -= 1
        result = kept[call] if uses[call] else kept.pop(call)
        return result if tensor.position is None else result[tensor.position]

    for tensor in (tensors := list(tensors)):
        count(tensor)
    return map(take, tensors)


def _before_cast(tensor: Deferred) -> Tensor | None:
    call = tensor.call
    return call.args[0] if call.function is aten._to_copy.default and call.args[0].device == tensor.device else None


def _results_of(call: _Call) -> Any:
    def blank(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    kwargs, device = dict(map_tensors(blank, call.kwargs)), call.kwargs.get("device") or call.inputs[0].device
    kwargs.pop("device", None)
    results = call.function(*map_tensors(blank, call.args), **kwargs)
    if isinstance(results, Tensor):
        return Deferred(results, device, call)
    return [Deferred(result, device, call, position) for position, result in enumerate(results)]
