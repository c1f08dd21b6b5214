"""Parameters that are read outside their unit's forward, such as by a parent module or a loss.

From a forward until its backward the shards have a subclass that sees each use of them. A use that a plain model would
compute with gets a gathered copy, whose gradient joins the unit's.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _torch
from shardwise.containers import find_tensors, map_tensors
from shardwise.engine.parameter import ManagedParameter

_TRANSPOSES, _ALIASES = {"T", "mT", "t", "transpose"}, {"data", "detach"}
_QUESTIONS = {
    *("__format__", "__hash__", "__len__", "__repr__", "__set__", "data_ptr", "dim", "element_size", "get_device"),
    *("ndimension", "nelement", "numel", "size", "storage_offset", "stride", "untyped_storage"),
}
_ON_SHARDS = ("_foreach_", "_fused_", "is_", "register_", "__deepcopy__", "__reduce_ex__")

_owners: WeakValueDictionary[int, ManagedParameter] = WeakValueDictionary()  # by the shard's id
_views = WeakIdKeyDictionary()  # of a watched shard: what it is a view of, and how to make it from the whole


class WatchedShard(DTensor):
    __slots__ = ()

    @classmethod
    @_torch.never_compile
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if is_attribute := name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        if name in _QUESTIONS or (is_attribute and name not in _TRANSPOSES | _ALIASES):
            return _torch.call_plainly(function, args, kwargs)
        tensors = find_tensors([args, kwargs])
        shards: list[Tensor] = [tensor for tensor in tensors if type(tensor) is cls]
        owners = [owner for shard in shards if (owner := _owner_of(shard))]
        if (
            not owners
            or len(owners) < len(shards)
            or name.startswith(_ON_SHARDS)
            or _changes_a_shard(name, args, kwargs)
        ):
            return _on_shards(function, args, kwargs, shards)
        if name in _ALIASES or not _wants_whole(tensors, owners):
            result = _on_shards(function, args, kwargs, shards)
            # Aliases stay on the shard, where a write must go. Outside a forward they are for state dicts.
            if args and (name in _TRANSPOSES or (name in _ALIASES and _schedule_of(owners[0]).is_in_forward)):
                _views[result] = args[0], lambda whole: function(whole, *args[1:], **kwargs)
                watch([result])
            return result
        args, kwargs = map_tensors(lambda t: _borrow(t) if type(t) is cls else t, (args, kwargs))
        return function(*args, **kwargs)


def register(parameters: Iterable[ManagedParameter]) -> None:
    _owners.update({id(parameter.sharded): parameter for parameter in parameters})


def watch(shards: Iterable[Tensor]) -> None:
    _set_class(shards, WatchedShard)


def stop_watching(shards: Iterable[Tensor]) -> None:
    _set_class(shards, DTensor)


def is_watching(shards: Sequence[Tensor]) -> bool:
    return not shards or type(shards[0]) is WatchedShard


def _set_class(shards: Iterable[Tensor], kind: type) -> None:
    for shard in shards:
        shard.__class__ = kind


def _on_shards(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], shards: list[Tensor]) -> Any:
    """Copying or pickling a shard must see its own class."""
    stop_watching(shards)
    try:
        return function(*args, **kwargs) if shards else _torch.call_plainly(function, args, kwargs)
    finally:
        watch(shards)


def _owner_of(tensor: Tensor) -> ManagedParameter | None:
    if tensor in _views:
        return _owner_of(_views[tensor][0])
    owner = _owners.get(id(tensor))
    return owner if owner and owner.sharded is tensor and owner.unit.tree and owner.unit.tree.is_bound else None


def _schedule_of(owner: Any) -> Any:
    return owner.unit.tree.schedule


def _changes_a_shard(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    is_in_place = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    return isinstance(kwargs.get("out"), DTensor) or (is_in_place and (not args or isinstance(args[0], DTensor)))


def _wants_whole(tensors: list[Tensor], owners: list[ManagedParameter]) -> bool:
    """What works on DTensors alone keeps its meaning, but for the arithmetic of a forward."""
    if any(not isinstance(tensor, DTensor) and tensor.ndim for tensor in tensors):
        return True
    is_aside = any(_is_detached(tensor) for tensor in tensors)  # as in updating a moving average
    has_others = any(type(tensor) is DTensor for tensor in tensors) and not any(owner.is_split for owner in owners)
    call = _schedule_of(owners[0]).calls.current
    computes = call is not None and (torch.is_grad_enabled() or not (call.leaves_graph or call.runs))
    return computes and not is_aside and not has_others


def _is_detached(tensor: Tensor) -> bool:
    return tensor in _views and not tensor.requires_grad


def _borrow(tensor: Tensor) -> Tensor:
    if tensor in _views:
        source, remake = _views[tensor]
        return remake(_borrow(source))
    return _schedule_of(owner := _owners[id(tensor)]).borrow(owner)
