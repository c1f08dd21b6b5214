"""AdamW without DTensor's cost per operator."""

from collections.abc import Callable
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_, itemgetter, not_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from shardwise import _torch
from shardwise.offload import Row, any_leases, check_optimizer_fits, local_or_norm, placed_beside, update_stages
from shardwise.optim.runs import with_gradients
from shardwise.optim.sharing import update_on_both
from shardwise.optim.skipping import Skipper

MAX_SKIPPED_STEPS = 10
_FUSED_DEVICES = ("cpu", "cuda")
_is_cpu = attrgetter("is_cpu")


class _Work(NamedTuple):
    """What one group's update needs."""

    group: dict[str, Any]
    parameters: list[Tensor]
    rows: list[Row]
    idle_steps: list[Tensor]  # of the parameters of which this rank has no part
    is_fused: bool | None


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments, results and state dict, run fused on local shards.

    Sharded and plain parameters may be mixed. Pass `fused=False` or `foreach` to choose another of PyTorch's kernels.

    If any rank's gradient is not finite, all ranks skip the step and log that. More than `max_skipped_steps` of those
    in a row raise; None turns the check off.
    """

    is_fused_by_default = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        max_skipped_steps: int | None = MAX_SKIPPED_STEPS,
        **options: Any,
    ) -> None:
        if max_skipped_steps is not None and (type(max_skipped_steps) is not int or max_skipped_steps < 0):
            raise ValueError(f"max_skipped_steps must be a count or None, but is {max_skipped_steps!r}.")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
        self.skipper = None if max_skipped_steps is None else Skipper(max_skipped_steps)
        check_optimizer_fits(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "skipper": self.skipper and Skipper(self.skipper.most_in_a_row)}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self.defaults["differentiable"]:
            raise ValueError("shardwise.optim.AdamW cannot be differentiated through; use torch.optim.AdamW for that.")
        self._update_groups()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        _torch.call_plainly(super().zero_grad, (set_to_none,), {})  # after a forward, each use of a shard is slow

    @_torch.never_compile
    @torch.no_grad()
    def _update_groups(self) -> None:
        stand_ins = self._offloaded_norms()  # before they are touched
        works = [work for group in self.param_groups if (work := self._prepare(group))]
        found_inf = getattr(self, "found_inf", None)  # this and grad_scale are set by GradScaler
        if works and found_inf is None and self.skipper is not None:
            parameters = [parameter for work in works for parameter in work.parameters]
            gradients = stand_ins or [row[1] for work in works for row in work.rows]
            found_inf = self.skipper.check(parameters, gradients, all(work.is_fused for work in works))
            if found_inf.is_cpu:
                works, found_inf = [] if found_inf else works, None
        for work in works:
            self._update(work, found_inf)

    def _offloaded_norms(self) -> list[Tensor] | None:
        if not any_leases():
            return None
        gradients = (parameter.grad for group in self.param_groups for parameter in group["params"])
        found = (local_or_norm(gradient) for gradient in gradients if gradient is not None)
        return [tensor for tensor in found if tensor.numel()]

    def _prepare(self, group: dict[str, Any]) -> _Work | None:
        """A column at a time, since a Python loop over many small parameters takes longer than their update."""
        parameters, gradients = with_gradients(group["params"])
        if not parameters:
            return None
        weights, fused = _torch.locals_of(parameters), group["fused"]
        if fused is None and group["foreach"] is None:
            fused = not any(map(Tensor.is_complex, weights)) and parameters[0].device.type in _FUSED_DEVICES
        states = [self.state[parameter] or self._start_state(parameter, group["amsgrad"]) for parameter in parameters]
        if (fused or group["capturable"]) and not all(map(_is_cpu, weights)):
            for state, weight in zip(states, weights, strict=True):
                if state["step"].is_cpu and not weight.is_cpu:  # new, or just loaded
                    state["step"] = state["step"].to(weight.device)

        def column(name: str) -> list[Tensor]:
            return list(map(itemgetter(name), states))

        moments = (_torch.locals_of(column(name)) for name in ("exp_avg", "exp_avg_sq"))
        peaks = _torch.locals_of(column("max_exp_avg_sq")) if group["amsgrad"] else repeat(None)
        gradients = _local_gradients(gradients, parameters, weights)
        rows = list(zip(weights, gradients, *moments, peaks, column("step"), strict=False))
        sizes = list(map(Tensor.numel, weights))
        idle_steps = [row[5] for row in compress(rows, map(not_, sizes))]
        return _Work(group, parameters, list(compress(rows, sizes)), idle_steps, fused)

    def _update(self, work: _Work, found_inf: Tensor | None) -> None:
        for step in work.idle_steps:
            step += 1 if found_inf is None else 1 - found_inf.to(step.device).view(())
        settings = work.group["lr"], *work.group["betas"], getattr(self, "grad_scale", None)
        if work.is_fused and not any(isinstance(setting, Tensor) for setting in settings):
            for rows in update_stages(work.rows):
                update_on_both(rows, found_inf, partial(self._run_kernel, work))
        else:
            self._run_kernel(work, work.rows, found_inf)

    def _run_kernel(self, work: _Work, rows: list[Row], found_inf: Tensor | None) -> None:
        if not rows:
            return
        group, grad_scale = work.group, getattr(self, "grad_scale", None)
        weights, gradients, averages, squares, peaks, steps = map(list, zip(*rows, strict=True))
        columns = weights, gradients, averages, squares, peaks if group["amsgrad"] else [], steps
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1]}
        is_plain = not any(isinstance(setting, Tensor) for setting in (*settings.values(), grad_scale, found_inf))
        if work.is_fused and is_plain and all(map(_is_cpu, weights)):
            # This kernel takes any mix of types. PyTorch's way to it takes twice as long as it does, on small tensors.
            _torch.foreach_add_(steps, torch.ones((), device="cpu"), alpha=1.0)
            _torch.fused_adamw_(*columns, **settings)
            return
        adam(
            *columns,
            **settings,
            fused=work.is_fused,
            foreach=group["foreach"],
            capturable=group["capturable"],
            has_complex=not work.is_fused and any(map(torch.is_complex, weights)),
            decoupled_weight_decay=True,
            grad_scale=grad_scale,
            found_inf=found_inf,
        )

    def _start_state(self, parameter: Tensor, amsgrad: bool) -> dict[str, Any]:
        state = self.state[parameter]
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + amsgrad]:
            zeros = placed_beside(torch.zeros_like(_torch.local_of(parameter)), parameter)
            state[name] = _torch.wrap(zeros, _torch.spec_of(parameter)) if isinstance(parameter, DTensor) else zeros
        return state


def _local_gradients(gradients: list[Tensor], parameters: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    """Laid out as the weights are. The engine's own are so already."""
    if all(map(isinstance, gradients + parameters, repeat(DTensor))):
        found, specs_of = _torch.locals_of(gradients), partial(map, _torch.spec_of_dtensor)
        if all(map(is_, specs_of(gradients), specs_of(parameters))) and all(map(Tensor.is_contiguous, found + weights)):
            return found
    return list(map(_local_gradient, gradients, parameters, weights))


def _local_gradient(gradient: Tensor, parameter: Any, local: Tensor) -> Tensor:
    if isinstance(gradient, DTensor):
        if _torch.spec_of(gradient) is not _torch.spec_of(parameter) and gradient.placements != parameter.placements:
            gradient = gradient.redistribute(placements=parameter.placements)  # such as a pending sum
        gradient = _torch.local_of(gradient)
    if gradient.is_sparse:
        raise RuntimeError("AdamW does not support sparse gradients; use torch.optim.SparseAdam for those.")
    # Fused kernels walk memory and ignore strides.
    alike = (gradient.is_contiguous() and local.is_contiguous()) or gradient.stride() == local.stride()
    return gradient if alike else torch.empty_like(local).copy_(gradient)
