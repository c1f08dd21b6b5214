"""The autograd node between a bucket's shards and its gathered weights."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _torch

Gradients = Sequence[Tensor | None]
Receiver = Callable[[Sequence[int], Gradients], Gradients | None]


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, Sequence[int], Sequence[Tensor]], *shards: Tensor) -> Any:
        ctx.receiver, ctx.indices, outputs = parts
        ctx.shards = shards
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        receive = ctx.receiver()
        results = receive(ctx.indices, gradients) if receive else None
        for hooks in filter(None, map(_torch.post_accumulate_hooks, ctx.shards)):
            _defer(hooks, results is None)
        return None, *(results or [None] * len(gradients))


def link(shards: Sequence[Tensor], gathered: Sequence[Tensor], receive: Receiver) -> tuple[list[Tensor], Any]:
    """Make the trainable `gathered` tensors outputs of one node. Returns them all, and the node if there is one.

    The node saves nothing, so it serves every forward until a parameter is frozen or replaced. Autograd sums all
    uses of the weights before it runs the node, so `receive` gets each backward's gradients in one call, with the
    indices that they belong to. It returns the shards' gradients, or None if it will deliver them itself.
    """
    results, node = list(gathered), None
    if indices := [index for index, shard in enumerate(shards) if shard.requires_grad]:
        # Weak, because the garbage collector cannot see a cycle that passes through an autograd node.
        parts = weakref.WeakMethod(receive), indices, [gathered[index] for index in indices]  # type: ignore[arg-type]
        with torch.enable_grad():
            outputs = _Link.apply(parts, *(shards[index] for index in indices))
        for index, output in zip(indices, outputs, strict=True):
            results[index] = output
        node = outputs[0].grad_fn
        _torch.run_as_soon_as_ready(node)
    for tensor in results:
        _torch.pass_as_parameter(tensor)
    return results, node


def linked_shard(node: Any, output_number: int) -> Tensor | None:
    """The shard behind an output of `node`, if that is a link."""
    return node.shards[output_number] if _torch.function_of(node) is _Link else None


class _Deferred:
    """A post-accumulate hook. Autograd calls these even when it has been given no gradient to accumulate."""

    def __init__(self, hook: Callable[[Tensor], None]) -> None:
        self.hook, self.skips_next = hook, False

    def __call__(self, shard: Tensor) -> None:
        skips, self.skips_next = self.skips_next, False
        if not skips:
            self.hook(shard)


def _defer(hooks: dict[int, Any], defers: bool) -> None:
    for key, hook in hooks.items():
        hooks[key] = hook if isinstance(hook, _Deferred) else _Deferred(hook)
        hooks[key].skips_next = defers


def run_deferred_hooks(shards: Sequence[Tensor]) -> None:
    """Run the post-accumulate hooks, now that the shards' gradients have arrived."""
    for shard in filter(_torch.post_accumulate_hooks, shards):
        with torch.no_grad():
            for hook in list((_torch.post_accumulate_hooks(shard) or {}).values()):
                (hook.hook if isinstance(hook, _Deferred) else hook)(shard)
