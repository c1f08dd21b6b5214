"""The styles that split a module. PyTorch's of the same names are accepted too."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from shardwise.tensor_parallel.converting import spread_of
from shardwise.tensor_parallel.group import group_for
from shardwise.tensor_parallel.layers import (
    ColumnForward,
    Kind,
    Matrix,
    Placing,
    RowForward,
    TokenwiseForward,
    matrix_of,
)

_PYTORCHS_PRIVATE_STEPS = ("_prepare_input_fn", "_prepare_output_fn", "_partition_linear_fn", "_partition_embedding_fn")


class ParallelStyle(ABC):
    """A way to parallelize one module. Subclass it and write `_apply`."""

    src_data_rank: int | None = 0  # `parallelize_module` sets these two
    module_name = ""

    @abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        """Change the module in place, and return it."""

    def label(self, module: nn.Module) -> str:
        return f"'{self.module_name}'" if self.module_name else type(module).__name__

    def __repr__(self) -> str:
        settings = {name: value for name, value in vars(self).items() if not hasattr(ParallelStyle, name)}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"


class MatrixStyle(ParallelStyle):
    def __init__(self, source: Placement, target: Placement, use_local_output: bool, heads: int | None) -> None:
        if unused := [name for name in _PYTORCHS_PRIVATE_STEPS if hasattr(self, name)]:
            raise TypeError(f"{type(self).__name__} defines {unused[0]}, which is never called here. Override _apply.")
        if heads is not None and not _is_count(heads):
            raise ValueError(f"heads must be a positive whole number, but is {heads!r}.")
        spread_of(source), spread_of(target)
        self.input_layouts, self.output_layouts = (source,), (target,)
        self.use_local_output, self.heads = use_local_output, heads

    @abstractmethod
    def parts(self, matrix: Matrix) -> Sequence[int]:
        """The widths that the ranks share out, each on its own."""

    def check(self, module: nn.Module) -> Matrix:
        label, style = self.label(module), type(self).__name__
        if (matrix := matrix_of(module)) is None:
            raise NotImplementedError(
                f"{style} splits Linear, Embedding and Conv1D, but {label} is a {type(module).__name__}. "
                "Name the layers inside it, or write a ParallelStyle."
            )
        options = [name for name in ("max_norm", "scale_grad_by_freq", "sparse") if getattr(module, name, None)]
        if matrix.kind is Kind.EMBEDDING and options:
            raise NotImplementedError(f"{style} cannot split {label}, which sets {options[0]}. Leave it whole.")
        if self.heads and any(width % self.heads for width in self.parts(matrix)):
            raise ValueError(f"The widths {self.parts(matrix)} of {label} do not divide into {self.heads} heads.")
        return matrix

    def _placing(self, module: nn.Module, mesh: DeviceMesh, source: Placement) -> Placing:
        spreads = spread_of(source), spread_of(self.output_layouts[0])
        return Placing(
            module, group_for(mesh), self.label(module), self.src_data_rank, *spreads, not self.use_local_output
        )


class ColwiseParallel(MatrixStyle):
    """Split a `Linear`, `Embedding` or transformers `Conv1D` by its outputs.

    Args:
        input_layouts: How a plain input is spread; by default `Replicate()`.
        output_layouts: How to spread the output; by default `Shard(-1)`.
        use_local_output: Give a plain tensor rather than a DTensor.
        fused: The number of equal matrices that lie end to end in this one, such as 3 for Q, K and V, or a list of
            their widths. Each rank's output has its share of each, in the same order.
        heads: The number of groups of outputs that must not be cut: the attention's key/value heads. By default it
            is worked out from the parent module's `head_dim`, if it has one.
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
        fused: int | Sequence[int] = 1,
        heads: int | None = None,
    ) -> None:
        super().__init__(input_layouts or Replicate(), output_layouts or Shard(-1), use_local_output, heads)
        if not all(map(_is_count, fused if isinstance(fused, Sequence) and fused else [fused])):
            raise ValueError(f"fused must be a positive whole number or a list of widths, but is {fused!r}.")
        self.fused = fused

    def parts(self, matrix: Matrix) -> Sequence[int]:
        return list(self.fused) if isinstance(self.fused, Sequence) else [matrix.outputs // self.fused] * self.fused

    def check(self, module: nn.Module) -> Matrix:
        if sum(self.parts(matrix := super().check(module))) != matrix.outputs:
            raise ValueError(f"fused={self.fused} does not fit the {matrix.outputs} outputs of {self.label(module)}.")
        return matrix

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        matrix = self.check(module)
        ColumnForward(self._placing(module, device_mesh, self.input_layouts[0]), matrix, self.parts(matrix), self.heads)
        return module


class RowwiseParallel(MatrixStyle):
    """Split a `Linear` or transformers `Conv1D` by its inputs, or an `Embedding` by its vocabulary.

    Args:
        input_layouts: How a plain input is spread; by default `Shard(-1)`, or `Replicate()` for an embedding.
        output_layouts: How to spread the output; by default `Replicate()`.
        use_local_output: Give a plain tensor rather than a DTensor.
        heads: As for the `ColwiseParallel` layers before this one.
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
        heads: int | None = None,
    ) -> None:
        super().__init__(input_layouts or Shard(-1), output_layouts or Replicate(), use_local_output, heads)
        self.id_layout = input_layouts or Replicate()

    def parts(self, matrix: Matrix) -> Sequence[int]:
        return [matrix.inputs]

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        matrix = self.check(module)
        source = self.id_layout if matrix.kind is Kind.EMBEDDING else self.input_layouts[0]
        RowForward(self._placing(module, device_mesh, source), matrix, self.heads)
        return module


class SequenceParallel(ParallelStyle):
    """Run a module that treats each token alone, such as a norm or dropout, on this rank's part of the sequence.

    Args:
        sequence_dim: The dimension along which its input and output are split.
        use_local_output: Give a plain tensor rather than a DTensor.
    """

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self.sequence_sharding, self.use_local_output = (Shard(sequence_dim),), use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        group, dim, wraps = group_for(device_mesh), self.sequence_sharding[0].dim, not self.use_local_output
        TokenwiseForward(Placing(module, group, self.label(module), self.src_data_rank, dim, dim, wraps))
        return module


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
