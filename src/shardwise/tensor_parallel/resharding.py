"""`input_reshard`: keeping only this rank's part of the whole activations that backward needs."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise import _torch
from shardwise.containers import find_tensors
from shardwise.errors import ShardwiseError
from shardwise.layout import chunk_ranges
from shardwise.tensor_parallel.group import TensorGroup, group_for


def input_reshard[Module: nn.Module](
    module: Module, tp_device_mesh: DeviceMesh, input_reshard_dim: int | None = None
) -> Module:
    """Have each rank save a part of the module's whole activations, and gather them again in backward.

    It covers the tensors that are known to be equal on all ranks: the module's own inputs, the inputs of
    column-parallel layers and the outputs of row-parallel ones.

    Args:
        module: A module whose inputs are the same on all the mesh's ranks.
        tp_device_mesh: The mesh that it is split over.
        input_reshard_dim: The dimension to cut the saved tensors along; None leaves them whole.
    """
    if input_reshard_dim is not None:
        hooks = _Hooks(group_for(tp_device_mesh), input_reshard_dim)
        module.register_forward_pre_hook(hooks.enter, with_kwargs=True, prepend=True)
        module.register_forward_hook(hooks.leave, always_call=True)
    return module


class _Hooks:
    def __init__(self, group: TensorGroup, dim: int) -> None:
        self._group, self._dim = group, dim
        self._open: list[Any] = []

    @_torch.never_compile
    def enter(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        saver = _Saver(self._group, self._dim)
        self._open.append(torch.autograd.graph.saved_tensors_hooks(saver.pack, _Saved.unpack))
        self._open[-1].__enter__()
        self._group.on_whole.append(saver.note_whole)
        for tensor in find_tensors((args, kwargs)):
            saver.note_whole(tensor)

    @_torch.never_compile
    def leave(self, *_: Any) -> None:
        if self._open:  # not if an earlier hook raised
            self._group.on_whole.pop()
            self._open.pop().__exit__()


class _Saver:
    """One forward's saved tensors, by storage. A tensor may be saved before or after it is known to be whole."""

    def __init__(self, group: TensorGroup, dim: int) -> None:
        self._group, self._dim = group, dim
        self._shapes: weakref.WeakKeyDictionary[Any, tuple[torch.Size, torch.dtype]] = weakref.WeakKeyDictionary()
        self._memories: weakref.WeakKeyDictionary[Any, weakref.ref[_Memory]] = weakref.WeakKeyDictionary()

    def note_whole(self, tensor: Tensor) -> None:
        cuts = self._group.size > 1 and -tensor.ndim <= self._dim < tensor.ndim
        if cuts and _has_plain_memory(tensor) and tensor.is_floating_point() and _torch.fills_storage(tensor):
            self._shapes[tensor.untyped_storage()] = tensor.shape, tensor.dtype
            if memory := self._memory_of(tensor):
                memory.keep_part(self._group, self._dim, *self._shapes[tensor.untyped_storage()])

    def pack(self, tensor: Tensor) -> "_Saved":
        if not _has_plain_memory(tensor):
            return _Saved(tensor, _Memory(tensor))
        storage, memory = tensor.untyped_storage(), self._memory_of(tensor) or _Memory(tensor)
        self._memories[storage] = weakref.ref(memory)
        if storage in self._shapes:
            memory.keep_part(self._group, self._dim, *self._shapes[storage])
        return _Saved(tensor, memory)

    def _memory_of(self, tensor: Tensor) -> "_Memory | None":
        memory = self._memories.get(tensor.untyped_storage(), lambda: None)()
        is_same = memory and (memory.version, memory.dtype) == (_torch.version_of(tensor), tensor.dtype)
        return memory if is_same else None


class _Memory:
    """A storage as it was when saved, which all the tensors that view it share."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.version, self.dtype = tensor.detach(), _torch.version_of(tensor), tensor.dtype
        self._gather: Any = None
        self._gathered: Tensor | None = None
        self.readers = self._reads = 0

    def keep_part(self, group: TensorGroup, dim: int, shape: torch.Size, dtype: torch.dtype) -> None:
        if self._gather is None and dtype == self.dtype:
            dim, whole = dim % len(shape), self._tensor.as_strided([shape.numel()], [1], 0).view(shape)
            parts = chunk_ranges(shape[dim], group.size)
            part = whole.narrow(dim, parts[group.rank].start, len(parts[group.rank])).clone()
            self._tensor, sizes = part, tuple(map(len, parts))
            self._gather = lambda: group.exchange.all_gather(part, dim, sizes, "input_reshard").contiguous()

    def read(self) -> Tensor:
        if self._gather is None:
            if _torch.version_of(self._tensor) != self.version:
                raise ShardwiseError("A tensor that backward needs has been modified by an inplace operation.")
            return self._tensor
        whole = self._gather() if self._gathered is None else self._gathered
        self._reads += 1
        self._gathered = whole if self._reads % self.readers else None
        return whole


class _Saved:
    def __init__(self, tensor: Tensor, memory: _Memory) -> None:
        self._memory = memory
        self._view = (tensor.shape, tensor.stride(), tensor.storage_offset()) if _has_plain_memory(tensor) else None
        memory.readers += 1

    def unpack(self) -> Tensor:
        tensor = self._memory.read()
        return tensor if self._view is None else tensor.as_strided(*self._view)


def _has_plain_memory(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not is_special
