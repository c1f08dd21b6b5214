"""What happens around each call of a sharded module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.containers import Edit, find_tensors, map_tensors, undo
from shardwise.engine.schedule import Schedule, schedule_for
from shardwise.engine.tree import tree_for_forward
from shardwise.engine.unit import Unit, Use


@dataclass(slots=True)
class _Entry:
    schedule: Schedule
    use: Use
    is_root_call: bool
    input_nodes: list[Any]
    edits: list[Edit]  # to the caller's containers, which the module must get themselves, as it may change them


def call_gathered(unit: Unit, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Call `function` with the unit's parameters gathered, and arrange for its backward."""
    if unit.set_aside is not None:
        with unit.set_aside():
            return call_gathered(unit, function, args, kwargs)
    entry, args, kwargs = _enter(unit, args, kwargs)
    try:
        output = function(*args, **kwargs)
    except BaseException:
        _abandon(entry)
        raise
    return _leave(entry, output)


@_torch.never_compile
def _enter(unit: Unit, args: tuple, kwargs: dict[str, Any]) -> tuple[_Entry, tuple, dict[str, Any]]:
    schedule = schedule_for(tree := tree_for_forward(unit))
    if tree.offloads and schedule.calls.current is None and _torch.current_backward_id() == -1:
        for residence in tree.offloads:
            residence.announce(find_tensors([args, kwargs]))
    entry = _Entry(schedule, *schedule.enter_forward(unit), [], [])
    dtype = unit.precision.param_dtype if unit.precision.cast_forward_inputs else None
    moves = entry.is_root_call and unit.device.type != "cpu"

    def prepare(tensor: Tensor) -> Tensor:
        return _cast(tensor.to(unit.device) if moves else tensor, dtype)

    try:
        if dtype or moves:
            args, kwargs = map_tensors(prepare, args, entry.edits), kwargs and map_tensors(prepare, kwargs, entry.edits)
    except BaseException:
        _abandon(entry)
        raise
    entry.input_nodes = [value.grad_fn for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    return entry, args, kwargs


@_torch.never_compile
def _abandon(entry: _Entry) -> None:
    undo(entry.edits)
    entry.schedule.abandon_forward(entry.use, entry.is_root_call)


@_torch.never_compile
def _leave(entry: _Entry, output: Any) -> Any:
    use = entry.use
    try:
        undo(entry.edits)
        unit, tensors = use.unit, find_tensors(output)
        if (dtype := unit.precision.output_dtype) or any(_is_part_of_weights(tensor, unit) for tensor in tensors):
            output = map_tensors(lambda t: _cast(t.clone() if _is_part_of_weights(t, unit) else t, dtype), output, [])
            tensors = find_tensors(output)
        nodes = _entry_nodes(tensors, use.first_node) if torch.is_grad_enabled() else []
        if nodes and max(map(_torch.node_number, nodes)) + 1 < _torch.next_node_number():
            # Something computed after the outputs, such as an auxiliary loss, would run its backward before theirs.
            output = map_tensors(lambda tensor: tensor.clone() if tensor.grad_fn else tensor, output, [])
            nodes = _entry_nodes(find_tensors(output), use.first_node)
    except BaseException:
        _abandon(entry)
        raise
    entry.schedule.leave_forward(use, nodes, entry.input_nodes, entry.is_root_call)
    return output


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.dtype != dtype and tensor.is_floating_point() else tensor


def _is_part_of_weights(tensor: Tensor, unit: Unit) -> bool:
    """Such as a slice of a position table, which would dangle once the weights are freed."""
    storage = _torch.storage_id(_torch.local_of(tensor))
    return any(storage in bucket.storage_ids for needed in unit.needs for bucket in needed.buckets)


def _entry_nodes(outputs: list[Tensor], first_node: int) -> list[Any]:
    """The nodes made by this forward at which its backward can begin."""
    nodes: dict[Any, None] = {}
    for output in outputs:
        # Changing a view in place takes its own node out of the graph, but not its base's.
        for tensor in (output, _torch.view_base(output)):
            if tensor is not None and (node := tensor.grad_fn) and _torch.node_number(node) >= first_node:
                nodes[node] = None
    return list(nodes)
