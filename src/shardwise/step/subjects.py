"""Finding the models and optimizers that a step works on."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import _torch
from shardwise.containers import FROZEN_MAPPINGS
from shardwise.engine.unit import unit_of
from shardwise.step.tracing import Place, contents_of, is_trusted
from shardwise.tensor_parallel.layers import SplitForward

DEEPEST, LONGEST_COLLECTION, MOST_HELPERS = 3, 32, 32
_PLAIN = (Tensor, str, bytes, int, float, type(None), type, ModuleType, FunctionType)
_COLLECTIONS: Any = (list, tuple, dict, *FROZEN_MAPPINGS)


class Finder:
    """Looks among the arguments, and among the variables and attributes that the step and its own helpers name."""

    def __init__(self, step: Any) -> None:
        self._held: list[Any] = []
        while isinstance(step, functools.partial):
            self._held += [*step.args, *step.keywords.values()]
            step = step.func
        self._held.append(getattr(step, "__self__", step))
        self._step = step if inspect.isroutine(step) else getattr(step, "forward", None) or type(step).__call__
        self._readers: list[Callable[[], Any]] | None = None
        self._names: dict[str, None] = {}

    def find(self, args: tuple, kwargs: dict[str, Any]) -> tuple[nn.Module | Optimizer, ...]:
        values = [*args, *kwargs.values(), *self._held]
        if self._readers is None:  # not earlier, since the helpers may be defined after the step
            self._readers = list(self._read_code([type(value) for value in values if not isinstance(value, _PLAIN)]))
        return tuple(dict.fromkeys(self._search([*values, *[read() for read in self._readers]], DEEPEST)))

    def _read_code(self, classes: list[type]) -> Iterator[Callable[[], Any]]:
        functions = [inspect.unwrap(getattr(self._step, "__func__", self._step))]
        for function in (function for function in functions if inspect.isfunction(function)):  # the list grows
            names = function.__code__.co_names
            self._names.update(dict.fromkeys(names))
            readers = [functools.partial(function.__globals__.get, name) for name in names]
            readers += [functools.partial(contents_of, cell) for cell in function.__closure__ or ()]
            yield from readers
            methods = [inspect.getattr_static(kind, name, None) for kind in classes for name in names]
            for helper in map(inspect.unwrap, filter(inspect.isfunction, [*methods, *(read() for read in readers)])):
                is_library = is_trusted(helper.__module__) or Place(inspect.getfile(helper), 0).is_in_library
                if not is_library and helper not in functions and len(functions) < MOST_HELPERS:
                    functions.append(helper)

    def _search(self, values: Iterable[Any], depth: int) -> Iterator[nn.Module | Optimizer]:
        for value in values:
            if isinstance(value, _PLAIN):
                continue
            if isinstance(value, Optimizer) or (isinstance(value, nn.Module) and any(True for _ in value.parameters())):
                yield value
            if depth and isinstance(value, _COLLECTIONS):
                if len(value) <= LONGEST_COLLECTION:
                    yield from self._search(value.values() if isinstance(value, Mapping) else value, depth - 1)
            elif depth and (attributes := getattr(value, "__dict__", None)):
                yield from self._search([attributes[name] for name in self._names if name in attributes], depth - 1)


def outermost(found: Iterable[Any]) -> list[nn.Module]:
    models = [item for item in found if isinstance(item, nn.Module)]
    inner = {module for model in models for module in model.modules() if module is not model}
    return [model for model in models if model not in inner]


class Subjects:
    def __init__(self, found: tuple[nn.Module | Optimizer, ...]) -> None:
        self.models = outermost(found)
        self.optimizers = [item for item in found if isinstance(item, Optimizer)]
        modules = [module for model in self.models for module in model.modules()]
        self.units = list(dict.fromkeys(filter(None, map(unit_of, modules))))
        forwards = (vars(module).get("forward") for module in modules)
        self.groups = list(dict.fromkeys(layer.group for layer in forwards if isinstance(layer, SplitForward)))

    @property
    def parameters(self) -> list[Tensor]:
        stepped = (p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"])
        return list(dict.fromkeys([*(p for model in self.models for p in model.parameters()), *stepped]))

    @property
    def device(self) -> torch.device:
        """Where the step computes."""
        devices = [unit.device for unit in self.units] or [_torch.local_of(p).device for p in self.parameters]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
