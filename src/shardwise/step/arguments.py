"""A call's arguments: the tensors that a replay copies in, and the rest, which it must find unchanged."""

import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from shardwise.containers import FROZEN_MAPPINGS, map_tensors

_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_MAPPINGS: Any = (MutableMapping, *FROZEN_MAPPINGS)


class Arguments:
    def __init__(self, args: tuple, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.inputs: list[Tensor] = []
        self.objects: dict[int | str, list[Any]] = {}  # by argument; these count by identity
        self._places: dict[int, int] = {}
        named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        self.key = tuple((name, self._describe(value, name)) for name, value in named)

    def with_inputs(self, inputs: list[Tensor]) -> "Arguments":
        def swap(tensor: Tensor) -> Tensor:
            return inputs[self._places[id(tensor)]] if id(tensor) in self._places else tensor

        return Arguments(*map_tensors(swap, (self.args, self.kwargs)))

    def _describe(self, value: Any, name: int | str) -> Any:
        """Looks into the containers that `map_tensors` does."""
        kind = type(value)
        if kind is Tensor and value.layout is torch.strided:
            if (place := self._places.setdefault(id(value), len(self.inputs))) == len(self.inputs):
                self.inputs.append(value)
            return place, value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        if isinstance(value, _VALUES):
            return kind, value
        if isinstance(value, list | tuple):
            return kind, *(self._describe(item, name) for item in value)
        if isinstance(value, _MAPPINGS):
            return kind, *((key, self._describe(item, name)) for key, item in value.items())
        if dataclasses.is_dataclass(kind):
            return kind, *(self._describe(getattr(value, field.name, None), name) for field in dataclasses.fields(kind))
        self.objects.setdefault(name, []).append(value)
        return id(value)
