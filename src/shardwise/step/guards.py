"""Guards: a record of the Python state that a step can read, which is quick to compare with the present."""

from collections.abc import Callable, Collection
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch

Path = tuple[str, ...]  # the names that lead to a value
_NUMBERS_AND_TEXT = (bool, int, float, complex, str, bytes)


class Change(NamedTuple):
    path: Path
    replaces_tensor: bool  # so the old state will not come back


class Guards:
    def __init__(self) -> None:
        self._views: list[Collection] = []  # live, so they show the present
        self._view_paths: list[tuple[Path, list[str] | None]] = []
        self._empty: list[Collection] = []
        self._empty_paths: list[Path] = []
        self._readers: list[Callable[[], Any]] = []
        self._reader_paths: list[Path] = []
        self._tensors: list[Tensor] = []
        self._tensor_paths: dict[int, Path] = {}

    def watch_items(self, view: Collection, path: Path, keys: list[str] | None = None) -> None:
        if len(view):
            self._views.append(view)
            self._view_paths.append((path, keys))
        else:
            self._empty.append(view)
            self._empty_paths.append(path)

    def watch_value(self, read: Callable[[], Any], path: Path) -> None:
        self._readers.append(read)
        self._reader_paths.append(path)

    def watch_tensor(self, tensor: Tensor, path: Path) -> None:
        """Its memory, not its values, which a replay reads afresh."""
        self._tensors.append(tensor)
        self._tensor_paths[id(tensor)] = path

    def seal(self) -> None:
        self._trained = [tensor for tensor in self._tensors if tensor.requires_grad]
        self._sharded = [tensor for tensor in self._tensors if isinstance(tensor, DTensor)]
        self._plain = [tensor for tensor in self._tensors if not isinstance(tensor, DTensor)]
        self._lengths, self._items, self._memory, self._hooks = self._look()

    def change(self) -> Change | None:
        """What differs from when the guards were sealed."""
        lengths, items, memory, hooks = self._look()
        if any(self._empty):
            return Change(next(path for view, path in zip(self._empty, self._empty_paths, strict=True) if view), False)
        if lengths != self._lengths:
            return Change(self._view_paths[_first_difference(lengths, self._lengths)][0], False)
        if not all(map(is_, items, self._items)):
            paths = [(*path, keys[i]) if keys else path for (path, keys), n in self._spans() for i in range(n)]
            for now, then, path in zip(items, self._items, [*paths, *self._reader_paths], strict=True):
                if not _is_equal(now, then):
                    return Change(path, isinstance(then, Tensor) or path[-1:] in [("state",), ("param_groups",)])
            self._items = items
        if memory != self._memory:
            tensors = [*self._sharded, *self._plain, *self._plain, *self._tensors]  # in the order of `memory`
            return Change(self._tensor_paths[id(tensors[_first_difference(memory, self._memory)])], True)
        return None if hooks == self._hooks else Change(("register_hook",), False)

    def _spans(self) -> Any:
        return zip(self._view_paths, self._lengths, strict=True)

    def _look(self) -> tuple[list[int], list[Any], list[Any], list[Any]]:
        """This runs before each replay, so the loops are left to C."""
        items = [*chain.from_iterable(self._views), *[read() for read in self._readers]]
        memory: list[Any] = [*map(Tensor.data_ptr, chain(map(_torch.local_of_dtensor, self._sharded), self._plain))]
        memory += [*map(Tensor.size, self._plain), *map(attrgetter("requires_grad"), self._tensors)]
        tables = chain(map(_torch.gradient_hooks, self._trained), map(_torch.post_accumulate_hooks, self._trained))
        return [*map(len, self._views)], items, memory, [*chain.from_iterable(filter(None, tables))]


def _first_difference(first: list, second: list) -> int:
    return next(index for index, (one, other) in enumerate(zip(first, second, strict=True)) if one != other)


def _is_equal(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, tuple):
        return len(now) == len(then) and all(map(_is_equal, now, then))
    return isinstance(now, _NUMBERS_AND_TEXT) and now == then
