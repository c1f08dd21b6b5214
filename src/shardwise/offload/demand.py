"""Measuring the GPU memory that a step needs beside shards, gradients and optimizer state.

Memory is read as each unit begins. What happens in between is bounded by the allocator's own counts, which are never
reset, since the user may be reading them too.
"""

from collections import deque
from dataclasses import dataclass, fields, replace

from shardwise.offload.gpu import Usage

REMEMBERED_CALLS = 64


@dataclass
class Need:
    """Of one forward and the backward after it, in bytes."""

    input_size: int = 0  # in values
    held: int = 0  # the most at the start of any unit: activations, gathered weights, the user's own tensors
    forward_growth: int = 0  # the most that is added before the next unit starts. This takes in the loss.
    backward_growth: int = 0
    left: int = 0  # what is still held after backward
    gradients: int = 0

    def merged(self, other: "Need") -> "Need":
        return Need(*(max(getattr(self, field.name), getattr(other, field.name)) for field in fields(Need)))

    def for_input(self, size: int) -> "Need":
        """Attention may grow with the square of the length, but only within a unit."""
        if size <= self.input_size:
            return self
        ratio = size / self.input_size
        growths = {name: int(getattr(self, name) * ratio**2) for name in ("forward_growth", "backward_growth")}
        return replace(self, input_size=size, held=int(self.held * ratio), **growths)


class Demand:
    def __init__(self) -> None:
        self._past: dict[bool, deque[Need]] = {trains: deque(maxlen=REMEMBERED_CALLS) for trains in (False, True)}
        self.trains = True
        self.seen = Need()  # so far in this forward and backward
        self.expected: Need | None = None  # None: nothing like it has run
        self._has_ended = False
        self._last: tuple[Usage, bool] | None = None

    def begin(self, input_size: int, trains: bool) -> None:
        if self._has_ended:
            self._past[self.trains].append(self.seen)
        self.trains, self.seen, self._has_ended, self._last = trains, Need(input_size), False, None
        past = self._past[trains]
        most = Need(*map(max, zip(*(vars(need).values() for need in past), strict=True)))
        is_known = past and (most.input_size or not input_size)
        self.expected = most.for_input(input_size) if is_known else None

    def observe(self, usage: Usage, stored: int) -> None:
        """`stored` is the part of the usage that could be offloaded."""
        seen = self.seen
        seen.held = max(seen.held, usage.current - stored)
        if self._last is not None:
            before, in_backward = self._last
            growth = min(usage.ever - before.ever, usage.peak - before.current)
            if in_backward:
                seen.backward_growth = max(seen.backward_growth, growth)
            else:
                seen.forward_growth = max(seen.forward_growth, growth)

    def resume(self, usage: Usage, in_backward: bool) -> None:
        self._last = usage, in_backward

    def end_forward(self) -> None:
        self._has_ended = True

    def end_backward(self, left: int, gradients: int) -> None:
        self.seen.left, self.seen.gradients, self._last = left, gradients, None
