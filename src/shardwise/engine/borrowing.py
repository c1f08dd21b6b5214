"""Parameters that are read outside their unit's forward, such as by a parent module or a loss.

From a forward until its backward the shards have a subclass that sees each use of them. A use that a plain model would
compute with gets a gathered copy, whose gradient joins the unit's.
"""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.containers import find_tensors, map_tensors
from shardwise.engine.parameter import ManagedParameter

_TRANSPOSES = {"T", "mT", "t", "transpose"}
_QUESTIONS = {
    *("__format__", "__hash__", "__len__", "__repr__", "__set__", "data_ptr", "dim", "element_size", "get_device"),
    *("ndimension", "nelement", "numel", "size", "storage_offset", "stride", "untyped_storage"),
}
_ON_SHARDS = ("_foreach_", "_fused_", "is_", "register_", "__deepcopy__", "__reduce_ex__")

_owners: WeakValueDictionary[int, ManagedParameter] = WeakValueDictionary()  # by the shard's id


class WatchedShard(DTensor):
    __slots__ = ()

    @classmethod
    @_torch.never_compile
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if is_attribute := name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        if name in _QUESTIONS or (is_attribute and name not in _TRANSPOSES and name != "data"):
            return _torch.call_plainly(function, args, kwargs)
        tensors = find_tensors([args, kwargs])
        shards: list[Tensor] = [tensor for tensor in tensors if type(tensor) is cls]
        if _wants_whole(name, args, tensors, shards):
            args, kwargs = map_tensors(lambda t: _borrow(t) if type(t) is cls else t, (args, kwargs))
            return function(*args, **kwargs)
        # Copying or pickling a shard must see its own class.
        _set_class(shards, DTensor)
        try:
            return function(*args, **kwargs) if shards else _torch.call_plainly(function, args, kwargs)
        finally:
            _set_class(shards, cls)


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


def _wants_whole(name: str, args: tuple, tensors: list[Tensor], shards: list[Tensor]) -> bool:
    owners = [_owners.get(id(shard)) for shard in shards]
    schedules = [owner.unit.tree.schedule for owner in owners if owner and owner.unit.tree and owner.unit.tree.is_bound]
    is_change = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    if not shards or len(schedules) < len(shards) or name.startswith(_ON_SHARDS):
        return False
    if is_change and (not args or isinstance(args[0], DTensor)):
        return False
    if any(schedule.is_in_forward for schedule in schedules if schedule):
        return not any(type(tensor) is DTensor for tensor in tensors) or any(o and o.is_split for o in owners)
    # Anything that works on DTensors alone keeps its meaning, but a transpose is sure to meet an activation.
    is_mixed = any(not isinstance(tensor, DTensor) and tensor.ndim for tensor in tensors)
    return is_mixed or name in _TRANSPOSES


def _borrow(shard: Tensor) -> Tensor:
    parameter = _owners[id(shard)]
    assert parameter.unit.tree is not None and parameter.unit.tree.schedule is not None
    return parameter.unit.tree.schedule.borrow(parameter)
