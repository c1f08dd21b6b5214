"""Changing how an activation is spread over a group, and doing the reverse to its gradient.

A plain tensor's gradient is spread as the tensor is, except that a partial sum has a whole gradient.
"""

import weakref
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardwise import _torch
from shardwise.errors import ShardwiseError
from shardwise.layout import chunk_sizes
from shardwise.mesh import have_same_ranks
from shardwise.tensor_parallel.group import TensorGroup


class Uncut(Enum):
    WHOLE = auto()  # every rank has all of it
    PARTIAL = auto()  # it is the sum of what the ranks have


class Cut(NamedTuple):
    dim: int
    sizes: tuple[int, ...]


WHOLE, PARTIAL = Uncut.WHOLE, Uncut.PARTIAL
Spread = Uncut | int  # a number is the dimension that is split, as a user declares it
Form = Uncut | Cut


def spread_of(placement: Placement) -> Spread:
    if (spread := _spread_or_none(placement)) is None:
        raise ValueError(f"A layout must be Replicate(), Shard(dim) or Partial(), but is {placement!r}.")
    return spread


def convert(
    group: TensorGroup,
    tensor: Tensor,
    source: Spread,
    target: Spread,
    label: str,
    *,
    wraps: bool = False,
    width: int | None = None,
    gradient_is_partial: bool = False,
) -> Tensor:
    """`tensor`, spread as `target`, and as a DTensor if `wraps`.

    Args:
        source: How a plain tensor is spread; a DTensor knows.
        width: The whole size of the last dimension if it is known, which saves asking the other ranks.
        gradient_is_partial: Each rank will compute only its own term of the result's gradient.
    """
    was_wrapped, have = isinstance(tensor, DTensor), None
    if isinstance(tensor, DTensor):
        tensor, have = _understood(group, tensor)
    shape = list(tensor.shape)
    if have is None:
        source, target = _positive(source, shape, label), _positive(target, shape, label)
        if source == target and not wraps and not (gradient_is_partial and tensor.requires_grad):
            return tensor
        have = source if isinstance(source, Uncut) else _find_cut(group, shape, source, width, label)
    if isinstance(have, Cut):
        shape[have.dim] = sum(have.sizes)
    want = _form(group, _positive(target, shape, label), shape)
    step = _Step(group, label, tuple(shape), have, want, PARTIAL if gradient_is_partial else _of_gradient(want))
    return _Convert.apply(tensor, step, was_wrapped, wraps)


def whole_input(group: TensorGroup, tensor: Tensor, source: Spread, label: str, user: object) -> Tensor:
    """The input of a column-parallel layer.

    Layers that read one tensor in a row, as q, k and v do, get the same result, so that autograd adds up their
    gradients before the ranks do.
    """
    if tensor.is_inference():  # it has no version, by which to notice a change
        return convert(group, tensor, source, WHOLE, label)
    key, last = (source, _torch.version_of(tensor), tensor.requires_grad, torch.is_grad_enabled()), group.last_input
    if last and last.tensor() is tensor and last.key == key and user not in last.users:
        last.users.append(user)
        return last.result
    result = convert(group, tensor, source, WHOLE, label, gradient_is_partial=True)
    if result is not tensor:
        forget = weakref.ref(tensor, lambda _: setattr(group, "last_input", None))
        group.last_input = _LastInput(forget, key, [user], result)
    return result


class _LastInput(NamedTuple):
    tensor: weakref.ref
    key: tuple
    users: list[object]
    result: Tensor


class _Step(NamedTuple):
    group: TensorGroup
    label: str
    shape: tuple[int, ...]
    source: Form
    target: Form
    gradient: Form  # of the result, unless that is a DTensor


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, step: _Step, was_wrapped: bool, wraps: bool) -> Tensor:
        ctx.step, ctx.was_wrapped = step, was_wrapped
        return _run(step, tensor, wraps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        step, is_wrapped = ctx.step, isinstance(gradient, DTensor)
        have, want = step.gradient, _of_gradient(step.source)
        if isinstance(gradient, DTensor):
            gradient, have = _understood(step.group, gradient)
        if ctx.was_wrapped and have is PARTIAL and want is WHOLE:
            want = PARTIAL  # whatever made the DTensor may need only a part of the sum
        reverse = _Step(step.group, step.label, step.shape, have, want, step.source)
        if torch.is_grad_enabled():
            return _Convert.apply(gradient, reverse, is_wrapped, ctx.was_wrapped), None, None, None
        return _run(reverse, gradient, ctx.was_wrapped), None, None, None


def _run(step: _Step, tensor: Tensor, wraps: bool) -> Tensor:
    group, label, shape, have, want, _ = step
    local, exchange = _torch.local_of(tensor), group.exchange
    if have == want or group.size == 1:
        local = local.detach()
    elif have is PARTIAL:
        local = (
            exchange.reduce_scatter(local, *want, label) if isinstance(want, Cut) else exchange.all_reduce(local, label)
        )
    else:
        local = exchange.all_gather(local, *have, label) if isinstance(have, Cut) else local.detach()
        if isinstance(want, Cut):
            part = local.narrow(want.dim, sum(want.sizes[: group.rank]), want.sizes[group.rank])
            local = part.clone(memory_format=torch.contiguous_format)
        elif want is PARTIAL and group.rank:
            local = torch.zeros_like(local)
    if not wraps:
        return local
    placement = Shard(want.dim) if isinstance(want, Cut) else Replicate() if want is WHOLE else Partial()
    return _torch.wrap(local.contiguous(), group.spec(placement, shape, local.dtype))


def _of_gradient(form: Form) -> Form:
    return WHOLE if form is PARTIAL else form


def _form(group: TensorGroup, spread: Spread, shape: Sequence[int]) -> Form:
    return spread if isinstance(spread, Uncut) else Cut(spread, chunk_sizes(shape[spread], group.size))


def _find_cut(group: TensorGroup, shape: Sequence[int], dim: int, width: int | None, label: str) -> Cut:
    if width is not None and dim == len(shape) - 1:
        return Cut(dim, chunk_sizes(width, group.size))
    return Cut(dim, tuple(group.exchange.share_number(shape[dim], label)))


def _positive(spread: Spread, shape: Sequence[int], label: str) -> Spread:
    if isinstance(spread, Uncut):
        return spread
    if not -len(shape) <= spread < len(shape):
        raise ShardwiseError(f"{label} has the layout Shard({spread}), but got a tensor of shape {tuple(shape)}.")
    return spread % len(shape)


def _understood(group: TensorGroup, tensor: DTensor) -> tuple[Tensor, Form]:
    """The tensor and its form. DTensor's own rules make whole what is placed in a way unknown here."""
    if not have_same_ranks(tensor.device_mesh, group.mesh):
        raise ShardwiseError(f"A layer that is split over {group.mesh} got a DTensor on {tensor.device_mesh}.")
    if (spread := _spread_or_none(tensor.placements[0])) is None:
        return tensor.redistribute(placements=[Replicate()]), WHOLE
    return tensor, _form(group, _positive(spread, tensor.shape, "A DTensor"), tensor.shape)


def _spread_or_none(placement: Any) -> Spread | None:
    if type(placement) is Shard:
        return placement.dim
    if type(placement) is Partial and placement.reduce_op == "sum":
        return PARTIAL
    return WHOLE if type(placement) is Replicate else None
