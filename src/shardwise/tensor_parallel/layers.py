"""What runs in place of a split module's `forward`."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardwise import _torch
from shardwise.containers import map_tensors
from shardwise.errors import ShardwiseError
from shardwise.layout import chunk_ranges, chunk_sizes
from shardwise.tensor_parallel.checks import check_gradient, check_input, check_summed
from shardwise.tensor_parallel.converting import PARTIAL, WHOLE, Spread, convert, whole_input
from shardwise.tensor_parallel.group import TensorGroup
from shardwise.tensor_parallel.heads import from_chunks, to_chunks
from shardwise.tensor_parallel.weights import SplitParameter


class Kind(Enum):
    LINEAR = auto()  # its weight is (outputs, inputs)
    CONV1D = auto()  # transformers' linear layer, whose weight is (inputs, outputs)
    EMBEDDING = auto()


@dataclass(frozen=True)
class Matrix:
    """A module that can be split by columns or rows."""

    kind: Kind
    inputs: int
    outputs: int
    has_own_forward: bool

    @property
    def output_dim(self) -> int:
        return int(self.kind is not Kind.LINEAR)


def matrix_of(module: nn.Module) -> Matrix | None:
    base: Any
    for base in type(module).__mro__:
        is_conv1d = base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")
        if kind := Kind.CONV1D if is_conv1d else {nn.Linear: Kind.LINEAR, nn.Embedding: Kind.EMBEDDING}.get(base):
            if isinstance(weight := module.weight, nn.UninitializedParameter) or not isinstance(weight, Tensor):
                return None
            first, second = weight.shape
            widths = (second, first) if kind is Kind.LINEAR else (first, second)
            return Matrix(kind, *widths, getattr(_plain_forward(module), "__func__", None) is not base.forward)
    return None


def _plain_forward(module: nn.Module) -> Any:
    forward: Any = module.forward
    return forward.plain_forward if isinstance(forward, SplitForward) else forward


@dataclass(frozen=True)
class Placing:
    """Where a style is applied, and how the module's input and output are spread."""

    module: nn.Module
    group: TensorGroup
    label: str
    source_rank: int | None
    source: Spread
    target: Spread
    wraps: bool  # the output is a DTensor

    def split(self, name: str, placement: Placement, owner: nn.Module | None = None) -> SplitParameter:
        owner = self.module if owner is None else owner
        return SplitParameter(owner, name, self.label, self.group.mesh, placement, self.source_rank)


class SplitForward:
    """Making one splits the module's parameters and takes over its `forward`."""

    is_implied = False  # by a tie to a layer in the plan

    def __init__(self, placing: Placing) -> None:
        self.placing, self.group, self.label = placing, placing.group, placing.label
        self.plain_forward = _plain_forward(placing.module)
        placing.module.__dict__["forward"] = self

    def __getstate__(self) -> dict[str, Any]:
        # Pickle would look a bound method up by name, and find this object.
        is_method = getattr(self.plain_forward, "__func__", None) is type(self.placing.module).forward
        return {**self.__dict__, "plain_forward": None if is_method else self.plain_forward}

    def _run_plain_forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self.placing.module
        return (self.plain_forward or type(module).forward.__get__(module))(*args, **kwargs)


def note_output(group: TensorGroup, output: Tensor, spread: Spread, has_empty_part: bool = False) -> None:
    """Choose the random stream for what follows."""
    if spread is WHOLE:
        group.streams.use_shared()
        for tell in group.on_whole:
            tell(output)
    else:
        group.streams.use_own(has_empty_part)


class _MatrixForward(SplitForward):
    def __init__(self, placing: Placing, matrix: Matrix, weight_dim: int, bias_placement: Placement) -> None:
        self.matrix, module = matrix, placing.module
        self.weight = placing.split("weight", Shard(weight_dim))
        self.bias = None if getattr(module, "bias", None) is None else placing.split("bias", bias_placement)
        self._padding_id: int | None = getattr(module, "padding_idx", None)
        self._checks_input, self._checks_gradient = True, placing.target is WHOLE and not placing.wraps
        super().__init__(placing)

    def _whole(self, input: Tensor) -> Tensor:
        whole = whole_input(self.group, input, self.placing.source, self.label, self)
        if self._checks_input or self.group.is_checking:
            check_input(self.group, self.label, whole)
            self._checks_input = False
        for tell in self.group.on_whole:
            tell(whole)
        return whole

    def _linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.weight.local()
        return F.linear(input, weight if self.matrix.kind is Kind.LINEAR else weight.t(), bias)

    def _on_dtensors(self, input: Tensor, needed: Spread, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        """A subclass may do anything in its forward, so DTensor's rules must follow it."""
        width = None if self.matrix.kind is Kind.EMBEDDING else self.matrix.inputs
        input = convert(self.group, input, self.placing.source, needed, self.label, wraps=True, width=width)
        output = self._run_plain_forward(input, *args, **kwargs)
        if not isinstance(output, DTensor):
            raise ShardwiseError(f"The forward of {self.label} must return one tensor. Leave it out of the plan.")
        return output

    def _convert_output(self, output: Tensor, spread: Spread) -> Tensor:
        target, wraps = self.placing.target, self.placing.wraps
        output = convert(self.group, output, spread, target, self.label, wraps=wraps, width=self.matrix.outputs)
        if (self._checks_gradient or (self.group.is_checking and target is WHOLE and not wraps)) and output.grad_fn:
            self._checks_gradient = False
            output.register_hook(partial(check_gradient, self.group, self.label))
        return output


class ColumnForward(_MatrixForward):
    """Each rank computes some of the outputs from all inputs."""

    def __init__(self, placing: Placing, matrix: Matrix, parts: Sequence[int], heads: int | None) -> None:
        super().__init__(placing, matrix, matrix.output_dim, Shard(0))
        regrouping = self._regrouping = from_chunks(parts, heads, self.group.size)
        sizes = regrouping.after if regrouping else chunk_sizes(matrix.outputs, self.group.size)
        self.local_width, self._has_empty_part = sizes[self.group.rank], 0 in sizes

    @_torch.never_compile
    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.matrix.has_own_forward or args or kwargs:
            output = self._on_dtensors(input, WHOLE, args, kwargs)
        elif self.matrix.kind is Kind.EMBEDDING:
            output = self._look_up(self._whole(input))
        else:
            output = self._linear(self._whole(input), self.bias.local() if self.bias else None)
        output, target = self._convert_output(output, -1), self.placing.target
        if self._regrouping and not self.placing.wraps and target in (-1, output.ndim - 1):
            output = self._regrouping.apply(output, self.group.exchange, self.label)
        note_output(self.group, output, target, self._has_empty_part)
        return output

    def _look_up(self, ids: Tensor) -> Tensor:
        if (weight := self.weight.local()).size(1):
            return F.embedding(ids, weight, self._padding_id)
        return F.embedding(ids, F.pad(weight, (0, 1)))[..., :0]  # CUDA's kernel crashes on no columns


class RowForward(_MatrixForward):
    """Each rank computes a term of every output from some of the inputs."""

    def __init__(self, placing: Placing, matrix: Matrix, heads: int | None) -> None:
        super().__init__(placing, matrix, 1 - matrix.output_dim, Replicate())
        self._regrouping = to_chunks(matrix.inputs, heads, self.group.size)
        self._rows = chunk_ranges(matrix.inputs, self.group.size)[self.group.rank]

    @_torch.never_compile
    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        group, source, is_embedding = self.group, self.placing.source, self.matrix.kind is Kind.EMBEDDING
        if not is_embedding and not isinstance(input, DTensor) and source in (-1, input.ndim - 1):
            input = self._as_chunk(input)
        if self.matrix.has_own_forward or args or kwargs:
            term = self._on_dtensors(input, WHOLE if is_embedding else -1, args, kwargs)
        elif is_embedding:
            term = self._look_up(self._whole(input))
        else:
            bias = convert(group, self.bias.local(), WHOLE, PARTIAL, self.label) if self.bias else None
            term = self._linear(convert(group, input, source, -1, self.label), bias)
        output = self._convert_output(term, PARTIAL)
        note_output(group, output, self.placing.target)
        return output

    def _as_chunk(self, input: Tensor) -> Tensor:
        regrouping = self._regrouping
        if input.size(-1) != (width := regrouping.before[self.group.rank] if regrouping else len(self._rows)):
            raise ShardwiseError(
                f"{self.label} takes {width} of its {self.matrix.inputs} input features on this rank, but got "
                f"{input.size(-1)}. Split the layer before it with ColwiseParallel and the same `heads`, or pass "
                "RowwiseParallel(input_layouts=Replicate())."
            )
        self.group.streams.align_unless_own(self.label)
        if self._checks_input and input.requires_grad:
            self._checks_input = False
            check_summed(self.group, self.label, input)
        return regrouping.apply(input, self.group.exchange, self.label) if regrouping else input

    def _look_up(self, ids: Tensor) -> Tensor:
        rows, weight, padding = self._rows, self.weight.local(), self._padding_id
        # An id that no rank has is left out of range, so that it raises on all.
        theirs = ((ids >= 0) & (ids < rows.start)) | ((ids >= rows.stop) & (ids < self.matrix.inputs))
        ids = (ids - (rows.start if rows else 0)).masked_fill_(theirs, 0)
        weight = weight if rows else F.pad(weight, (0, 0, 0, 1))
        found = F.embedding(ids, weight, rows.index(padding) if padding is not None and padding in rows else None)
        return found.masked_fill_(theirs.unsqueeze(-1), 0)


class TokenwiseForward(SplitForward):
    """Each rank runs the whole module on its own part of the input, so the ranks add up its gradients."""

    def __init__(self, placing: Placing) -> None:
        self.parameters = [
            placing.split(name, Replicate(), owner)
            for owner in placing.module.modules()
            for name, _ in list(owner.named_parameters(recurse=False, remove_duplicate=False))
        ]
        super().__init__(placing)

    @_torch.never_compile
    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        group, label, cut = self.group, self.label, self.placing.source
        input = convert(group, input, cut, cut, label)
        group.streams.use_own()
        tables = [(_torch.parameter_table(parameter.module), parameter.name) for parameter in self.parameters]
        held = [table[name] for table, name in tables]
        local = [convert(group, p.local(), WHOLE, WHOLE, label, gradient_is_partial=True) for p in self.parameters]
        try:
            _put(tables, local)
            output = self._run_plain_forward(input, *args, **kwargs)
        finally:
            _put(tables, held)
        return map_tensors(lambda tensor: convert(group, tensor, cut, cut, label, wraps=self.placing.wraps), output)


def _put(tables: Sequence[tuple[dict[str, Any], str]], tensors: Sequence[Tensor]) -> None:
    for (table, name), tensor in zip(tables, tensors, strict=True):
        table[name] = tensor
