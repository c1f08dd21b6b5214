"""Split parameters: DTensors at rest, and local tensors in forward."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import _torch
from shardwise.engine.dtensor_rules import apply_rules_to
from shardwise.engine.replaced import note_replaced
from shardwise.errors import ShardwiseError
from shardwise.mesh import job_table


class SplitParameter:
    """Replaces a module's parameter with a DTensor. A parameter that is tied to a split one stays tied."""

    def __init__(
        self, module: nn.Module, name: str, label: str, mesh: DeviceMesh, placement: Placement, source_rank: int | None
    ) -> None:
        self.module, self.name, self._label = module, name, f"'{name}' of {label}"
        table = _torch.parameter_table(module)
        if name not in table or isinstance(table[name], nn.UninitializedParameter):
            raise ValueError(f"{self._label} is not a plain parameter with a shape, so it cannot be split.")
        original, split = table[name], successor_of(table[name])
        if split is None:
            parts = distribute_tensor(original.detach(), mesh, [placement], src_data_rank=source_rank)
            local = _torch.local_of(parts).clone(memory_format=torch.contiguous_format)
            spec = _torch.make_spec(mesh, [placement], original.shape, original.dtype)
            split = _successors()[original] = _torch.wrap_as_parameter(local, spec, original.requires_grad)
            split.__dict__.update(original.__dict__)
            note_replaced(original, self._label)
            if original.requires_grad:
                original.register_hook(partial(_refuse_stray_gradient, self._label))
        elif split.placements != (placement,) or split.device_mesh != mesh:
            raise ValueError(
                f"{self._label} must be placed {placement!r} on {mesh}, but it or a parameter tied to it is already "
                f"placed {split.placements} on {split.device_mesh}. An embedding that is tied to a ColwiseParallel "
                "head takes RowwiseParallel."
            )
        table[name], self.spec = split, _torch.spec_of(split)
        apply_rules_to(self)

    def local(self) -> Tensor:
        """This rank's part of what the module now holds, with a gradient that reaches it."""
        weight = getattr(self.module, self.name)
        if not isinstance(weight, DTensor) or weight.placements != self.spec.placements:
            raise ShardwiseError(
                f"{self._label} must be a DTensor placed {self.spec.placements} when its module runs. "
                "Change the model before splitting it, and call a sharded model through its root."
            )
        if weight.requires_grad and torch.is_grad_enabled():
            return _Local.apply(weight)
        return _torch.local_of(weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        apply_rules_to(self)


def successor_of(parameter: Tensor) -> Any:
    """The DTensor that the parameter is or was split into, if any."""
    return parameter if isinstance(parameter, DTensor) else _successors().get(parameter)


def _successors() -> WeakIdKeyDictionary:
    return job_table().setdefault("split parameters", WeakIdKeyDictionary())


def _refuse_stray_gradient(label: str, gradient: Tensor) -> NoReturn:
    raise ShardwiseError(
        f"{label} was split, but something tied to it still uses the unsplit weight. "
        "Call parallelize_module on a module that holds both."
    )


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: DTensor) -> Tensor:
        ctx.weight = weight
        return _torch.local_of(weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weight, spec = ctx.weight, _torch.spec_of(ctx.weight)
        if torch.is_grad_enabled():
            return DTensor.from_local(gradient, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
        # A matrix's gradient is new, but a bias may be handed the output's own.
        gradient = gradient.to_dense().contiguous() if gradient.ndim == 2 else gradient.clone()
        if min(gradient.shape, default=2) < 2:  # such a dimension may have any stride, which fused optimizers reject
            gradient = gradient.reshape(-1).view(gradient.shape)
        if not weight.is_leaf or not _torch.backward_accumulates_everywhere() or _torch.gradient_hooks(weight):
            return _torch.wrap(gradient, spec)
        # Autograd would store it through DTensor's dispatch, which takes longer than a small layer's arithmetic.
        if (total := weight.grad) is None:
            weight.grad = _torch.wrap(gradient, spec) if weight.requires_grad else None
        elif total.placements == spec.placements:
            _torch.local_of(total).add_(gradient)
        else:
            return _torch.wrap(gradient, spec)
        return None
