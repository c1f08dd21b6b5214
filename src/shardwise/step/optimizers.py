"""Running stock optimizers on their quickest kernels, for the length of each `step()`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from shardwise import _compiler, _torch
from shardwise.mesh import is_capturing
from shardwise.optim import AdamW

_FUSED = (optim.Adam, optim.AdamW, AdamW, optim.SGD)
_FOREACH = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
)
_SCALARS = ("step", "mu_product", "eta", "mu")  # state that a capturable optimizer keeps on the device
STREAMS = 4

Group = dict[str, Any]


class FastOptimizers:
    """The settings change only inside `step()`, so schedulers and state dicts see the user's own."""

    def __init__(self, optimizers: Sequence[Optimizer], for_graphs: bool) -> None:
        self._for_graphs = for_graphs
        self._optimizers = [optimizer for optimizer in optimizers if type(optimizer) in (*_FUSED, *_FOREACH)]
        self._skippers = [each.skipper for each in optimizers if isinstance(each, AdamW) and each.skipper]
        self._rates: dict[tuple[Optimizer, int], tuple[Tensor, float]] = {}  # on the device, and what that holds
        self._scheduled: set[tuple[Optimizer, int]] = set()
        self._undo = contextlib.ExitStack()

    @property
    def scheduled_groups(self) -> list[Group]:
        """Those whose learning rate the last `step()` read from the device."""
        return [optimizer.param_groups[index] for optimizer, index in self._scheduled]

    def before_call(self) -> None:
        """What `step()` would do on the host, and a replay does not."""
        for skipper in self._skippers:
            skipper.poll()
        for (optimizer, index), (tensor, _) in self._rates.items():
            rate = float(optimizer.param_groups[index]["lr"])
            self._rates[optimizer, index] = tensor.fill_(rate), rate

    @contextlib.contextmanager
    def enabled(self) -> Iterator[None]:
        handles = [optimizer.register_step_pre_hook(self._speed_up) for optimizer in self._optimizers]
        for optimizer in self._optimizers:
            handles.append(optimizer.register_step_post_hook(self._restore))
            _compiler.run_step_hook_first(optimizer, handles[-1])
        for skipper in self._skippers:
            skipper.is_polled_outside = True
        try:
            yield
        finally:
            for skipper in self._skippers:
                skipper.is_polled_outside = False
            self._restore()
            for handle in handles:
                handle.remove()

    def _speed_up(self, optimizer: Optimizer, *_: Any) -> None:
        captures_fused = False
        for index, group in enumerate(optimizer.param_groups):
            self._scheduled.discard((optimizer, index))
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters or group.get("differentiable") or any(p.grad.is_sparse for p in parameters):
                continue
            device = _torch.local_of(parameters[0]).device
            fuses = group.get("fused") or (type(optimizer) in _FUSED and _can_fuse(optimizer, group, parameters))
            has_tensors = any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ())))
            if has_tensors and not group.get("fused"):  # only some kernels take settings as tensors
                continue
            changes: Group = {"fused": fuses, "foreach": not fuses} if "fused" in group else {"foreach": True}
            if self._for_graphs and device.type == "cuda" and "capturable" in group:
                changes["capturable"] = True
            if device.type == "cuda" and (fuses or changes.get("capturable")):
                _move_scalars(optimizer, parameters)
            # In a tensor, the rate has single precision.
            is_single = all(parameter.dtype != torch.float64 for parameter in parameters)
            if self._for_graphs and fuses and type(optimizer) in _FUSED and is_single and not has_tensors:
                self._scheduled.add((optimizer, index))
                changes["lr"] = self._rate_on(device, (optimizer, index), float(group["lr"]))
            captures_fused = captures_fused or (fuses and is_capturing(device))
            self._undo.callback(group.update, {key: group[key] for key in changes})
            group.update(changes)
        if captures_fused:
            self._undo.enter_context(_SideBySide())

    def _restore(self, *_: Any) -> None:
        self._undo.close()

    def _rate_on(self, device: torch.device, key: tuple[Optimizer, int], rate: float) -> Tensor:
        tensor, held = self._rates.get(key) or (torch.empty((), dtype=torch.float32, device=device), None)
        self._rates[key] = tensor if held == rate else tensor.fill_(rate), rate
        return tensor


class _SideBySide(TorchFunctionMode):
    """A fused update is a row of kernels, none of which fills the GPU. In a graph they can run at once for free."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function not in _torch.fused_updates or not _torch.local_of(args[0][0]).is_cuda:
            return function(*args, **kwargs or {})
        caller = torch.cuda.current_stream()
        streams = [torch.cuda.Stream() for _ in args[0][:STREAMS]]
        for first, stream in enumerate(streams):
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                function(*(tensors[first::STREAMS] for tensors in args), **kwargs or {})
        for stream in streams:
            caller.wait_stream(stream)


def _can_fuse(optimizer: Optimizer, group: Group, parameters: list[Any]) -> bool:
    local_of, states = _torch.local_of, [optimizer.state.get(parameter, {}) for parameter in parameters]
    if group["fused"] is False or len({state.get("momentum_buffer") is None for state in states}) > 1:
        return False  # fused SGD starts all its buffers in one step
    for parameter, state in zip(parameters, states, strict=True):
        local = local_of(parameter)
        if not local.is_floating_point() or not (local.is_cpu or local.is_cuda):
            return False
        # Fused kernels walk memory and ignore strides.
        others = (local_of(t) for t in (parameter.grad, *state.values()) if isinstance(t, Tensor) and t.ndim)
        if not all(t.is_contiguous() if local.is_contiguous() else t.stride() == local.stride() for t in others):
            return False
    return True


def _move_scalars(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for key in _SCALARS:
            if isinstance(value := state.get(key), Tensor) and value.is_cpu:
                state[key] = value.to(_torch.local_of(parameter).device, torch.float32)
