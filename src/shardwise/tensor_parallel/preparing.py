"""The styles that change how a module's inputs or outputs are spread, and leave its parameters alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from shardwise import _torch
from shardwise.tensor_parallel.converting import WHOLE, Spread, convert, spread_of
from shardwise.tensor_parallel.group import TensorGroup, group_for
from shardwise.tensor_parallel.styles import ParallelStyle

Layouts = Placement | Sequence[Placement | None] | None
Change = tuple[Spread, Spread] | None  # None leaves a value as it is


class PrepareModuleInput(ParallelStyle):
    """Redistribute a module's arguments from one layout each to another. None leaves an argument alone.

    The module gets DTensors, or plain tensors with `use_local_output`.
    """

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        desired_input_layouts: Layouts = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_output: bool = False,
    ) -> None:
        self.input_layouts, self.desired_input_layouts = _paired(input_layouts, desired_input_layouts, "input")
        self.input_kwarg_layouts = dict(input_kwarg_layouts or {})
        self.desired_input_kwarg_layouts = dict(desired_input_kwarg_layouts or {})
        if self.input_kwarg_layouts.keys() != self.desired_input_kwarg_layouts.keys():
            raise ValueError("input_kwarg_layouts and desired_input_kwarg_layouts must name the same arguments.")
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        desired = self.desired_input_kwarg_layouts
        by_name = {name: _change(layout, desired[name]) for name, layout in self.input_kwarg_layouts.items()}
        changes = list(map(_change, self.input_layouts, self.desired_input_layouts))
        hook = _Hook(group_for(device_mesh), self.label(module), not self.use_local_output, changes, by_name)
        module.register_forward_pre_hook(hook.on_inputs, with_kwargs=True)
        return module


class PrepareModuleOutput(ParallelStyle):
    """Redistribute a module's outputs from one layout each to another. None leaves an output alone."""

    def __init__(self, *, output_layouts: Layouts, desired_output_layouts: Layouts, use_local_output: bool = True):
        self.output_layouts, self.desired_output_layouts = _paired(output_layouts, desired_output_layouts, "output")
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        changes = list(map(_change, self.output_layouts, self.desired_output_layouts))
        hook = _Hook(group_for(device_mesh), self.label(module), not self.use_local_output, changes, {})
        module.register_forward_hook(hook.on_outputs)
        return module


class PrepareModuleInputOutput(ParallelStyle):
    """`PrepareModuleInput` and `PrepareModuleOutput` together."""

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        desired_input_layouts: Layouts = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_input: bool = False,
        output_layouts: Layouts,
        desired_output_layouts: Layouts,
        use_local_output: bool = True,
    ) -> None:
        self.prepare_module_input = PrepareModuleInput(
            input_layouts=input_layouts,
            desired_input_layouts=desired_input_layouts,
            input_kwarg_layouts=input_kwarg_layouts,
            desired_input_kwarg_layouts=desired_input_kwarg_layouts,
            use_local_output=use_local_input,
        )
        self.prepare_module_output = PrepareModuleOutput(
            output_layouts=output_layouts,
            desired_output_layouts=desired_output_layouts,
            use_local_output=use_local_output,
        )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for style in (self.prepare_module_input, self.prepare_module_output):
            style.module_name = self.module_name
            style._apply(module, device_mesh)
        return module


@dataclass(eq=False)
class _Hook:
    group: TensorGroup
    label: str
    wraps: bool
    by_position: Sequence[Change]
    by_name: Mapping[str, Change]

    @_torch.never_compile
    def on_inputs(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        args = self._convert_all(args, "positional arguments") if self.by_position else args
        return args, {name: self._convert(value, self.by_name.get(name)) for name, value in kwargs.items()}

    @_torch.never_compile
    def on_outputs(self, module: nn.Module, args: tuple, output: Any) -> Any:
        outputs = self._convert_all(output if isinstance(output, tuple) else (output,), "outputs")
        return outputs[0] if len(outputs) == 1 else getattr(output, "_make", tuple)(outputs)

    def _convert_all(self, values: tuple, what: str) -> tuple:
        if len(values) != len(self.by_position):
            raise ValueError(f"{self.label} has {len(values)} {what}, but {len(self.by_position)} layouts for them.")
        if targets := {change[1] for change in self.by_position if change}:
            self.group.streams.use_shared() if targets == {WHOLE} else self.group.streams.use_own()
        return tuple(map(self._convert, values, self.by_position))

    def _convert(self, value: Any, change: Change) -> Any:
        if change is None or value is None:
            return value
        if not isinstance(value, Tensor):
            raise TypeError(f"{self.label} has a layout for a {type(value).__name__}. Give that one None.")
        return convert(self.group, value, *change, self.label, wraps=self.wraps)


def _paired(given: Layouts, desired: Layouts, what: str) -> tuple[tuple, tuple]:
    first, second = ((item,) if isinstance(item, Placement) else tuple(item or ()) for item in (given, desired))
    if len(first) != len(second):
        raise ValueError(f"{what}_layouts and desired_{what}_layouts must have the same length.")
    return first, second


def _change(given: Placement | None, desired: Placement | None) -> Change:
    return None if given is None else (spread_of(given), spread_of(desired or given))
