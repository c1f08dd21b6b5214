"""Watching the operators that one step runs, for those that need the host."""

import sys
import traceback
import weakref
from typing import Any

import torch
from torch import Tensor

from shardwise import _compiler, _torch
from shardwise.step.tracing import Trace

aten = torch.ops.aten
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


class OperatorWatch(_compiler.DispatchMode):
    def __init__(self, trace: Trace, device: torch.device) -> None:
        super().__init__()
        self._trace, self._device = trace, device
        self._made: set[int] = set()
        self.older_storages: dict[int, weakref.ref] = {}  # those that the step used and did not make
        self.ran_backward = False

    def used(self, tensor: Tensor) -> bool:
        """Whether the step used the memory of a tensor from before it."""
        return _torch.storage_id(_torch.local_of(tensor)) in self.older_storages

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        inputs = _tensors_in((*args, *(kwargs or {}).values()))
        older = [tensor for tensor in inputs if _torch.storage_id(tensor) not in self._made]
        if operator is not aten.lift_fresh.default:
            self.older_storages.update({_torch.storage_id(t): weakref.ref(t.untyped_storage()) for t in older})
        result = operator(*args, **kwargs or {})
        outputs = _tensors_in(result if isinstance(result, tuple | list) else [result])
        aliased = () if operator is aten.lift_fresh.default else map(_torch.storage_id, older)
        self._made |= {*map(_torch.storage_id, outputs)} - {*aliased}
        self.ran_backward |= _torch.current_backward_id() != -1
        if isinstance(result, Tensor) and result.is_sparse:
            self._trace.note_obstacle("it makes a sparse tensor", sys._getframe())
        elif (what := self._obstacle(operator, args, kwargs or {}, inputs, older, outputs)) and not _is_agreement():
            self._trace.note_obstacle(what, sys._getframe())
        return result

    def _obstacle(
        self, operator: Any, args: tuple, kwargs: dict, inputs: list[Tensor], older: list[Tensor], outputs: list[Tensor]
    ) -> str | None:
        here = self._device.type
        if operator in _INDEXING:  # one value under one mask is a masked fill
            has_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
            needs_host = has_mask and (operator is aten.index.Tensor or args[2].numel() > 1)
        else:
            needs_host = any(tag in operator.tags for tag in _READS_VALUES) and kwargs.get("output_size") is None
        if needs_host and any(tensor.device.type == here for tensor in inputs):
            return "the host reads a tensor's values"
        if operator.namespace == "c10d" and "barrier" in operator.name():
            return "it waits at a barrier"
        if operator is aten.lift_fresh.default:
            is_sent = here != "cpu" and any(tensor.device.type == here and tensor.numel() for tensor in inputs)
            return "it copies a Python value to the device" if is_sent else None
        on_host = [[tensor for tensor in each if tensor.device.type != here] for each in (inputs, older, outputs)]
        if not any(on_host):
            return None
        # Arithmetic on the step's own CPU constants comes out the same each time.
        if on_host[1] or operator.namespace == "c10d":
            return "it uses a CPU tensor"
        if len(on_host[0]) == len(inputs) and len(on_host[2]) == len(outputs):
            return "it draws random numbers on the CPU" if torch.Tag.nondeterministic_seeded in operator.tags else None
        if operator in (aten._to_copy.default, aten.copy_.default) or any(tensor.ndim for tensor in on_host[0]):
            return "it copies between the CPU and the device"
        return None


def _is_agreement() -> bool:
    """Whether the operator is part of a message between ranks on several hosts, which a replay does without."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(module.startswith("shardwise.channel") for module in modules)


def _tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _tensors_in(value)
        elif isinstance(value, Tensor) and _torch.storage_id(local := _torch.local_of(value)):
            found.append(local)
    return found
