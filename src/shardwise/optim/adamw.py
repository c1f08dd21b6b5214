"""AdamW without DTensor's cost per operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adam import adam

from shardwise import _torch

_FUSED_DEVICES = ("cpu", "cuda")


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments, results and state dict, run fused on local shards.

    Sharded and plain parameters may be mixed. Pass `fused=False` or `foreach` to choose another of PyTorch's kernels.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self.defaults["differentiable"]:
            raise ValueError("shardwise.optim.AdamW cannot be differentiated through; use torch.optim.AdamW for that.")
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        pairs = [(parameter, gradient) for parameter in group["params"] if (gradient := parameter.grad) is not None]
        if not pairs:
            return
        has_complex = any(parameter.is_complex() for parameter, _ in pairs)
        fused = group["fused"]
        if fused is None and group["foreach"] is None:
            fused = not has_complex and pairs[0][0].device.type in _FUSED_DEVICES
        steps_on_device = bool(fused or group["capturable"])

        local_of, rows, idle_steps = _torch.local_of, [], []
        for parameter, gradient in pairs:
            state = self.state[parameter] or self._start_state(parameter, group["amsgrad"])
            local, step = local_of(parameter), state["step"]
            if steps_on_device and step.is_cpu and not local.is_cpu:  # new, or just loaded
                step = state["step"] = step.to(local.device)
            if not local.numel():
                idle_steps.append(step)
                continue
            moments = local_of(state["exp_avg"]), local_of(state["exp_avg_sq"]), state.get("max_exp_avg_sq")
            rows.append((local, _local_gradient(gradient, parameter, local), *moments, step))

        found_inf = getattr(self, "found_inf", None)  # this and grad_scale are set by GradScaler
        for step in idle_steps:
            step += 1 if found_inf is None else 1 - found_inf.to(step.device).view(())
        if not rows:
            return
        weights, gradients, averages, squares, peaks, steps = map(list, zip(*rows, strict=True))
        adam(
            weights,
            gradients,
            averages,
            squares,
            [local_of(peak) for peak in peaks] if group["amsgrad"] else [],
            steps,
            fused=fused,
            has_complex=has_complex,
            decoupled_weight_decay=True,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=found_inf,
            **{name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize")},
            **{name: group[name] for name in ("foreach", "capturable")},
        )

    def _start_state(self, parameter: Tensor, amsgrad: bool) -> dict[str, Any]:
        state = self.state[parameter]
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + amsgrad]:
            zeros = torch.zeros_like(_torch.local_of(parameter))
            state[name] = _torch.wrap(zeros, _torch.spec_of(parameter)) if isinstance(parameter, DTensor) else zeros
        return state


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
