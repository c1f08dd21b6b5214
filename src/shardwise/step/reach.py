"""Following the names that a step used to everything that it could have read, and guarding that."""

import ctypes
import gc
import io
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import _compiler, _torch
from shardwise.containers import FROZEN_MAPPINGS
from shardwise.engine.unit import Unit
from shardwise.step.adoption import present_form
from shardwise.step.guards import Guards, Path
from shardwise.step.tracing import PURE_MODULES, Trace, computes_names, contents_of, is_trusted

MOST_OBJECTS = 500_000
_ABSENT = object()
_UNCHANGING = (type(None), int, float, complex, str, bytes, range, slice, Enum, np.generic, np.ufunc, np.dtype)
_MAPPINGS = (dict, *FROZEN_MAPPINGS)
_CACHED_FUNCTION = type(cache(int))
_UNWATCHABLE = (
    ctypes._SimpleCData,
    ctypes.Array,
    Iterator,
    np.ndarray,
    bytearray,
    memoryview,
    torch.Generator,
    np.random.Generator,
    np.random.RandomState,
)


class Reach:
    """An attribute counts as read if any line that ran names it, on any object. That errs towards guarding too much."""

    def __init__(self, trace: Trace, roots: Mapping[str, Any], scheduled_groups: Collection[dict[str, Any]]) -> None:
        self.guards, self.units = Guards(), set[Unit]()
        self.trained: list[Tensor] = []  # the tensors that may get a gradient
        self.unwatchable: tuple[str, Path] | None = None
        uses = list(trace.uses())
        self._names = {use.name for _, use in uses if not any(kind in use.operation for kind in ("FAST", "DEREF"))}
        self._named = {use.name for _, use in uses}
        self._open_names = {use.name for code, use in uses if computes_names(code)}
        self._open_ids = trace.ids_read_by_computed_names
        self._scheduled = set() if "lr" in self._names or "get_last_lr" in self._names else {*map(id, scheduled_groups)}
        self._seen: dict[tuple, Any] = {}
        self._waiting: deque[tuple[Any, Path]] = deque((value, (name,)) for name, value in roots.items())

        for table in _compiler.global_hook_tables():
            self._waiting.append((table, ("a global hook",)))
        variables = {(id(trace.globals[c]), u.name): c for c, u in uses if u.operation.endswith(("_GLOBAL", "D_NAME"))}
        for (_, name), code in variables.items():
            self._follow(partial(trace.globals[code].get, name, _ABSENT), (name,))
        self._waiting.extend((sys.modules.get(u.name), (u.name,)) for _, u in uses if u.operation == "IMPORT_NAME")
        gc.unfreeze()  # or what `gc.freeze` has set aside would be missed
        traced = set(map(id, trace.lines))  # hashing code is slow
        for function in gc.get_objects():  # a frame does not tell which function it runs
            if type(function) is FunctionType and id(function.__code__) in traced:
                self._visit_function(function)
        while self._waiting and len(self._seen) < MOST_OBJECTS:
            value, path = self._waiting.popleft()
            if not issubclass(type(value), _UNCHANGING) and (key := self._key(value, path)) not in self._seen:
                self._seen[key] = value
                self._visit(value, path)
        if self._waiting:
            self.unwatchable = f"collection of over {MOST_OBJECTS:,} objects", self._waiting[-1][1]
        self.guards.seal()

    def _key(self, value: Any, path: Path) -> tuple:
        """An object is visited again if the name that now leads to it calls for more."""
        if issubclass(type(value), Tensor | nn.Module | Optimizer | dict | list | tuple):
            return (id(value),)
        return id(value), self._is_open(value, path), path[-1] in self._named

    def _is_open(self, value: Any, path: Path) -> bool:
        """Whether the step may have read attributes of it that it does not name."""
        return id(value) in self._open_ids or path[-1] in self._open_names

    def _visit_namespace(self, table: Mapping[str, Any], path: Path, is_open: bool) -> None:
        self._visit_named(table, path)
        if is_open:
            self.guards.watch_items(table.values(), path, list(table))

    def _follow(self, read: Any, path: Path) -> None:
        self.guards.watch_value(read, path)
        self._waiting.append((read(), path))

    def _visit_function(self, function: FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name in self._named:
                self._follow(partial(contents_of, cell), (name,))
        self._waiting.extend(
            (value, (function.__name__,)) for value in (function.__defaults__, function.__kwdefaults__)
        )

    def _visit(self, value: Any, path: Path) -> None:
        kind = type(value)  # not `isinstance`, which a proxy may answer by running code
        if issubclass(kind, Tensor):
            self._visit_tensor(present_form(value), path)
        elif issubclass(kind, ModuleType):
            if not is_trusted(vars(value).get("__name__")):
                self._visit_namespace(vars(value), path, self._is_open(value, path))
        elif issubclass(kind, type):
            for base in (base for base in value.__mro__ if not is_trusted(base.__module__) and base is not object):
                self._visit_namespace(vars(base), path, self._is_open(value, path))
        elif issubclass(kind, MethodType | BuiltinFunctionType):
            self._waiting.append((value.__self__, path))
        elif _hides_its_state(kind):
            if path[-1] in self._named:
                self.unwatchable = self.unwatchable or (kind.__name__, path)
        elif kind is Unit:
            self.units.add(value)
            self.guards.watch_items(vars(value.options).values(), path, list(vars(value.options)))
        elif issubclass(kind, nn.Module | Optimizer) or not kind.__module__.startswith(_compiler.INNER_PACKAGES):
            self._visit_contents(value, path)
            if kind not in (dict, OrderedDict, defaultdict, list, tuple, set):
                self._visit_attributes(value, path)

    def _visit_tensor(self, tensor: Tensor, path: Path) -> None:
        if _torch.storage_id(_torch.local_of(tensor)):
            self.guards.watch_tensor(tensor, path)
        if tensor.requires_grad and tensor.is_leaf:
            self.trained.append(tensor)
        self._visit_named(vars(tensor), path)
        self._waiting.extend((hooks(tensor), path) for hooks in (_torch.gradient_hooks, _torch.post_accumulate_hooks))

    def _visit_contents(self, value: Any, path: Path) -> None:
        kind, items = type(value), []
        if id(value) in self._scheduled:
            for key in value.keys() - {"lr"}:
                self._follow(partial(value.get, key), (*path, key))
        elif issubclass(kind, _MAPPINGS):
            base: Any = next(filter(partial(issubclass, kind), _MAPPINGS))  # a subclass's methods may do anything
            keys, items = list(base.keys(value)), list(base.values(value))
            self.guards.watch_items(
                base.values(value), path, [*map(str, keys)] if set(map(type, keys)) == {str} else None
            )
            if keys and path[-1] not in _compiler.MODULE_TABLES:  # whose keys go with their values
                self.guards.watch_items(base.keys(value), path)
        elif issubclass(kind, list | set | deque):
            self.guards.watch_items(value, path)
            items = list(value)
        elif issubclass(kind, tuple | frozenset):
            items = list(value)
        elif issubclass(kind, partial):
            items = [value.func, value.args, value.keywords]
        elif kind is _CACHED_FUNCTION:
            items = [
                item for held in gc.get_referents(value) for item in (held.values() if type(held) is dict else [held])
            ]
        elif kind is weakref.ref:
            items = [value()]
        elif kind is ContextVar:
            self._follow(partial(value.get, _ABSENT), path)
        self._waiting.extend((item, path) for item in items if not issubclass(type(item), ModuleType))

    def _visit_attributes(self, value: Any, path: Path) -> None:
        kind = type(value)
        self._waiting.append((kind, path))
        for name in self._names.intersection(slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ())):
            self._follow(partial(getattr, value, name, _ABSENT), (*path, name))
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        # PyTorch's code, which was not traced, reads the attributes of its own classes.
        is_torchs = any(is_trusted(base.__module__) for base in kind.__mro__)
        is_open = self._is_open(value, path)
        if kind is FunctionType or not (is_torchs or is_open):
            self._visit_named(attributes, path)
            self.guards.watch_value(attributes.__len__, path)
            return
        self.guards.watch_items(attributes.values(), path, list(attributes))
        follows_all = is_open or is_trusted(kind.__module__) or issubclass(kind, Optimizer)
        for name, item in attributes.items():
            is_idle = name.startswith("_") and ("state_dict" in name or "shardwise_parameters" in name)
            if name in self._names or ((follows_all or name.startswith("_")) and not is_idle):
                self._waiting.append((item, (*path, name)))

    def _visit_named(self, table: Mapping[str, Any], path: Path) -> None:
        for name in self._names.intersection(table):
            if not name.startswith("__"):
                self._follow(partial(table.get, name, _ABSENT), (*path, name))


def _hides_its_state(kind: type) -> bool:
    """Whether its instances may change in C, where no guard can look. Any use of a file is a call, which is seen."""
    package = kind.__module__.partition(".")[0].lstrip("_")
    has_attributes = kind.__dictoffset__ or hasattr(kind, "__slots__")
    is_opaque = package.startswith("cython") or not (has_attributes or package in (*PURE_MODULES, "datetime"))
    return (is_opaque or issubclass(kind, _UNWATCHABLE)) and not issubclass(kind, io.IOBase)
