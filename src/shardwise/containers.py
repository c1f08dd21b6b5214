"""Finding and replacing the tensors in a module's inputs and outputs, whatever holds them."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_OPAQUE = (str, bytes, int, float, type(None), type, nn.Module, ModuleType, FunctionType)


def find_tensors(value: Any) -> list[Tensor]:
    """Every tensor inside `value`, looking into collections and the attributes of other objects."""
    if isinstance(value, Tensor):
        return [value]
    found, waiting, seen = [], [value], {}
    while waiting:
        item = waiting.pop()
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen[id(item)] = item  # keeps it alive, so that its id is not reused
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple | set | frozenset | deque):
            waiting.extend(item)
        elif isinstance(item, Mapping):
            waiting.extend(item.values())
        elif dataclasses.is_dataclass(item):
            waiting.extend(_fields(item).values())
        else:
            waiting.extend(getattr(item, "__dict__", {}).values())
    return found


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `change` applied to its tensors. A container is copied only if something in it changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, _OPAQUE):
        return value
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        return _map_entries(change, value, value, type(value).__setitem__)
    if dataclasses.is_dataclass(value):
        return _map_entries(change, value, _fields(value), object.__setattr__)
    return value


def _map_entries(
    change: Callable[[Tensor], Tensor], container: Any, entries: Mapping, assign: Callable[[Any, Any, Any], None]
) -> Any:
    result = container
    for key, old in entries.items():
        if (new := map_tensors(change, old)) is not old:
            if result is container:
                result = copy.copy(container)
            assign(result, key, new)
    return result


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name, None) for field in dataclasses.fields(instance)}
