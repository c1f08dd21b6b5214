"""Finding where a backward enters units other than through their outputs, as a loss that a block has stored does.

Hooks on every node would slow every step. So each backward first walks its graph, stepping over each unit from its
output to its inputs, and only if that misses a unit that has run does it look at all nodes.
"""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakSet

from shardwise import _torch
from shardwise.engine.unit import Use

CALLS_REMEMBERED = 64  # of each unit, on average
INPUTS = "shardwise inputs"


class _Here(threading.local):
    """Autograd numbers each thread's nodes apart."""

    def __init__(self) -> None:
        self.histories: WeakSet[History] = WeakSet()


_here = _Here()


class History:
    """A model's recent uses. `watch` puts a use's hooks on nodes."""

    def __init__(self, unit_count: int, watch: Callable[[Use, Sequence[Any]], None]) -> None:
        self._uses: deque[Use] = deque(maxlen=CALLS_REMEMBERED * unit_count)
        self._second_order: dict[Use, Use] = {}  # the nodes that a backward made, and the forward that they lead into
        self._most, self.watch = CALLS_REMEMBERED * unit_count, watch
        _torch.before_each_backward(_watch_side_entries)

    def add(self, use: Use, output_nodes: Sequence[Any], input_nodes: Sequence[Any] | None) -> None:
        """`input_nodes` is None if other units ran inside this one."""
        use.end_node, last = _torch.next_node_number(), max(output_nodes, key=_torch.node_number)
        use.ends_in_output = _torch.node_number(last) + 1 == use.end_node
        if use.ends_in_output and input_nodes is not None:
            last.metadata[INPUTS] = input_nodes
        self._uses.append(use)
        _here.histories.add(self)

    def add_second_order(self, use: Use, forward: Use) -> bool:
        """These are never forgotten before their backward, so there may be no room."""
        if has_room := len(self._second_order) < self._most and self in _here.histories:
            self._second_order[use] = forward
        return has_room

    def forget_second_order(self, use: Use) -> None:
        self._second_order.pop(use, None)

    def unguarded(self, reached: set[int]) -> tuple[list[Use], list[Use]]:
        """Two kinds of use whose weights a backward that reaches these nodes may read with no hook before it.

        A loss may have read those of the first kind after them, and another backward has freed them since. The second
        kind may be entered other than through their outputs.
        """
        lowest, highest = min(reached), max((number for number in reached if number < _torch.FIRST_TO_RUN), default=-1)
        freed, missed = [], []
        for use in reversed(self._uses):
            if use.end_node <= lowest:
                break
            if use.unit.keeps_after_forward and not use.unit.held and use.first_node <= highest:
                freed.append(use)
            if not (use.ends_in_output and use.end_node - 1 in reached):
                missed.append(use)
        return freed, list(dict.fromkeys([*missed, *(use for pair in self._second_order.items() for use in pair)]))


@_torch.never_compile
def _watch_side_entries(roots: Sequence[Any]) -> bool:
    """Whether this thread has a model to watch."""
    histories = list(_here.histories)
    if not histories or _torch.current_backward_id() != -1:
        return False
    reached = set(map(_torch.node_number, _walk(roots, steps_over_units=True)))
    missed = []
    for history in histories if reached else ():
        freed, entered_aside = history.unguarded(reached)
        for use in freed:
            history.watch(use, [root for root in roots if root is not None])
        missed += [(history, use) for use in entered_aside]
    if missed:
        nodes = sorted(_walk(roots, steps_over_units=False), key=_torch.node_number)
        numbers = list(map(_torch.node_number, nodes))
        for history, use in missed:
            history.watch(use, nodes[bisect_left(numbers, use.first_node) : bisect_left(numbers, use.end_node)])
    return True


def _walk(roots: Iterable[Any], steps_over_units: bool) -> set[Any]:
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if steps_over_units and (inputs := node.metadata.get(INPUTS)) is not None:
                waiting += inputs
            elif not _torch.runs_as_soon_as_ready(node):
                waiting += [earlier for earlier, _ in node.next_functions]
    return seen
