"""Looks, at a layer's first call, for the mistakes that would make tensor parallelism wrong without an error."""

import logging

import torch
from torch import Tensor, nn

from shardwise import _torch
from shardwise.engine.link import linked_shard
from shardwise.tensor_parallel.group import TensorGroup

SAMPLE_SIZE = 16

logger = logging.getLogger("shardwise")


def warn_if_unequal(group: TensorGroup, tensor: Tensor, label: str) -> None:
    """Compare a sample of a tensor that should be the same on all ranks."""
    if group.size == 1 or not tensor.numel() or tensor.is_meta or tensor.is_complex():
        return
    sample = tensor.detach().flatten()[:: tensor.numel() // SAMPLE_SIZE + 1].float().tolist()
    group.exchange.share_number(0, label)  # so that a rank which is elsewhere gets a clear error
    samples = [torch.tensor(values, device="cpu") for values in group.exchange.channel.share(sample)]
    slack = 0.05 * float(samples[0].nan_to_num().abs().max())  # some kernels are not deterministic
    if not all(s.shape == samples[0].shape and s.allclose(samples[0], 0, slack, equal_nan=True) for s in samples):
        _warn_once(
            group,
            "The ranks of a tensor-parallel group gave different inputs to %s, so its results are wrong. Give them "
            "the same batch, and build the model from the same seed on each.",
            label,
        )


def warn_if_unsummed(group: TensorGroup, tensor: Tensor, label: str) -> None:
    """Follow a split activation back to where it was split, looking for unsplit parameters that act on it."""
    waiting, seen = [(tensor.grad_fn, tensor.output_nr)], set()
    while waiting and group.size > 1:
        node, number = waiting.pop()
        if node is None or node in seen or _torch.function_of(node).__module__.startswith(__package__):
            continue
        seen.add(node)
        parameter = getattr(node, "variable", None)
        if type(parameter) is nn.Parameter or (parameter := linked_shard(node, number)) is not None:
            _warn_once(
                group,
                "An unsplit parameter of shape %s acts on the split input of %s, so each rank gets only a part of its "
                "gradient. Give its module the style SequenceParallel(use_local_output=True), which adds them up.",
                tuple(parameter.shape),
                label,
            )
            return
        waiting += node.next_functions


def _warn_once(group: TensorGroup, message: str, *details: object) -> None:
    if message not in group.warnings:
        group.warnings.add(message)
        logger.warning(message, *details)
