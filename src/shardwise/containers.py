"""Finding and replacing the tensors in a module's inputs and outputs, whatever holds them."""

import builtins
import copy
import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

from torch import Tensor, nn

_OPAQUE = (str, bytes, int, float, type(None), type, nn.Module, ModuleType, FunctionType)
FROZEN_MAPPINGS: tuple[Any, ...] = (MappingProxyType, getattr(builtins, "frozendict", MappingProxyType))  # from 3.15

Assign = Callable[[Any, Any, Any], None]
Edit = tuple[Any, Assign, Any, Any]  # a container, how to set an entry, and an entry's old and new values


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


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, edits: list[Edit] | None = None) -> Any:
    """`value` with `change` applied to its tensors. A container is copied only if something in it changed.

    With `edits`, containers that can be changed keep their identity instead, and each change is added to that list.
    """
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, _OPAQUE):
        return value
    if type(value) is list:
        return _map_entries(change, value, dict(enumerate(value)), list.__setitem__, edits)
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item, edits) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        return _map_entries(change, value, value, type(value).__setitem__, edits)
    if isinstance(value, FROZEN_MAPPINGS):
        entries = map_tensors(change, tuple(value.values()), edits)
        is_same = all(map(operator.is_, entries, value.values()))
        return value if is_same else type(value)(dict(zip(value, entries, strict=True)))
    if dataclasses.is_dataclass(value):
        return _map_entries(change, value, _fields(value), object.__setattr__, edits)
    return value


def undo(edits: list[Edit]) -> None:
    """Put back the old values, wherever the new ones still are."""
    for container, assign, old, new in reversed(edits):
        is_keyed = isinstance(container, Mapping)
        entries = (
            enumerate(container) if type(container) is list else (container if is_keyed else _fields(container)).items()
        )
        for key in [key for key, item in entries if item is new]:
            assign(container, key, old)


def _map_entries(
    change: Callable[[Tensor], Tensor], container: Any, entries: Mapping, assign: Assign, edits: list[Edit] | None
) -> Any:
    result = container
    for key, old in list(entries.items()):
        if (new := map_tensors(change, old, edits)) is not old:
            if edits is not None:
                edits.append((container, assign, old, new))
            elif result is container:
                result = copy.copy(container)
            assign(result, key, new)
    return result


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name, None) for field in dataclasses.fields(instance)}
