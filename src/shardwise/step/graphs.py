"""Tier 3: one call of the step as a CUDA graph, and the tensors that go in and out of it."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from shardwise import _compiler, _torch
from shardwise.containers import map_tensors
from shardwise.step.arguments import Arguments
from shardwise.step.tracing import is_trusted

SPARE_MEMORY = 1.2

gradient_of = attrgetter("grad")


class CudaGraph:
    def __init__(self, device: torch.device) -> None:
        self._graph, self._device = torch.cuda.CUDAGraph(), device
        self.replay = self._graph.replay
        _compiler.before_groups_end(self._graph)

    @staticmethod
    def obstacle_on(device: torch.device) -> str | None:
        return None if device.type == "cuda" else "the step does not run on a CUDA device"

    @staticmethod
    def has_room(device: torch.device) -> bool:
        """A graph keeps its memory to itself, so there must be as much again for whatever runs outside it."""
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] > SPARE_MEMORY * cached

    def capture(self, run: Callable[[], Any]) -> Any:
        """Nothing runs on the device. Other threads, such as NCCL's watchdog or a data loader's, may go on."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()
        # Autograd's own thread would take a second workspace from cuBLAS.
        with torch.cuda.stream(torch.cuda.Stream(self._device)), torch.autograd.set_multithreading_enabled(False):
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = run()
                self._graph.capture_end()
            except BaseException:
                self._abandon(pool)
                raise
        return result

    def _abandon(self, pool: Any) -> None:
        with contextlib.suppress(RuntimeError):
            self._graph.capture_end()
        _compiler.forget_failed_capture(self._device, pool)


@contextlib.contextmanager
def told_of_capture(answer: bool) -> Iterator[list[str]]:
    """Fix what the user's code hears if it asks whether a graph is being captured. Gives the modules that asked.

    The capture must take the path that was inspected. transformers, for one, has a quicker path outside captures,
    which may read a tensor's values, and one for inside, which does not.
    """
    truth, askers = torch.cuda.is_current_stream_capturing, []

    def ask() -> bool:
        if is_trusted(module := sys._getframe(1).f_globals.get("__name__")):
            return truth()
        askers.append(str(module))
        return answer

    torch.cuda.is_current_stream_capturing = ask
    try:
        yield askers
    finally:
        torch.cuda.is_current_stream_capturing = truth


class CapturedStep:
    """`reads` says, for each parameter, whether the step uses the gradient that it finds there."""

    def __init__(
        self,
        graph: CudaGraph,
        run: Callable[[Arguments], Any],
        arguments: Arguments,
        parameters: Sequence[Tensor],
        reads: Sequence[bool],
    ) -> None:
        self._graph, self._inputs = graph, [tensor.clone() for tensor in arguments.inputs]
        self._readers = [parameter for parameter, is_read in zip(parameters, reads, strict=True) if is_read]
        self._read = list(map(gradient_of, self._readers))
        # Weak, so that gradients which the step drops make room for the new ones.
        found = [None if p.grad is None else weakref.ref(p.grad) for p in parameters]
        for parameter in (parameter for parameter in parameters if parameter.requires_grad):
            _compiler.renew_accumulator(parameter)
        try:
            self._output = map_tensors(Tensor.detach, graph.capture(lambda: run(arguments.with_inputs(self._inputs))))
            triples = zip(parameters, found, reads, strict=True)
            self._writers = [p for p, old, is_read in triples if is_read or not _is_untouched(p.grad, old)]
            self._written = list(map(gradient_of, self._writers))
        finally:  # nothing has run yet
            for parameter, old in zip(parameters, found, strict=True):
                parameter.grad = old() if old else None
        self._left = [gradient for gradient in self._written if gradient is not None]
        self._by_storage = list(
            {_torch.storage_id(local): local for local in map(_torch.local_of, self._left)}.values()
        )
        self._holders: tuple[int, int] | None = None

    def is_gradient_kept(self) -> bool:
        """Whether the user holds a gradient of the last replay, which the next would overwrite."""
        if self._holders is None or not self._left:
            return False
        # Count as after a replay, with each gradient on its parameter.
        others = [(p, p.grad) for p, left in zip(self._writers, self._written, strict=True) if p.grad is not left]
        self._leave_gradients()
        is_kept = any(map(int.__gt__, self._count_holders(), self._holders))
        for parameter, gradient in others:
            parameter.grad = gradient
        return is_kept

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        with torch.no_grad():
            if inputs:
                _torch.foreach_copy_(self._inputs, list(inputs))
            if not all(map(is_, map(gradient_of, self._readers), self._read)):
                sources = map(gradient_of, self._readers)
                _torch.foreach_copy_([*map(_torch.local_of, self._read)], [*map(_torch.local_of, sources)])
            self._graph.replay()
            self._leave_gradients()
            self._holders = self._holders or self._count_holders()
            return map_tensors(Tensor.clone, self._output)

    def _leave_gradients(self) -> None:
        if not all(map(is_, map(gradient_of, self._writers), self._written)):
            for parameter, gradient in zip(self._writers, self._written, strict=True):
                parameter.grad = gradient

    def _count_holders(self) -> tuple[int, int]:
        return sum(map(sys.getrefcount, self._left)), sum(map(_torch.storage_user_count, self._by_storage))


def _is_untouched(gradient: Tensor | None, old: weakref.ref | None) -> bool:
    return gradient is None if old is None else gradient is not None and gradient is old()
