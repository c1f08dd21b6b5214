"""Helpers for the tests of `compile`."""

import contextlib
from unittest import mock

import torch
from ranks import DEVICE
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TOP_TIER = 3 if DEVICE == "cuda" else 1  # of a small sharded model


class RecordedGraph(TorchDispatchMode):
    """Stands in for a CUDA graph on the CPU. A replay runs the recorded operators on the same memory, and no Python."""

    def __init__(self, device):
        super().__init__()
        self.calls, self.has_just_run = [], False

    obstacle_on = staticmethod(lambda device: None)
    has_room = staticmethod(lambda device: True)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            aliases = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.calls.append((operator, *aliases))
        return result

    def capture(self, run):
        with self:
            result = run()
        self.has_just_run = True
        return result

    def replay(self):
        for operator, args, kwargs, result in [] if self.has_just_run else self.calls:
            for target, value in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor):
                    target.copy_(value)
        self.has_just_run = False


def with_graphs():
    """Real graphs on a GPU, and recorded ones for a plain model on the CPU."""
    return (
        mock.patch("shardwise.step.replaying.CudaGraph", RecordedGraph) if DEVICE == "cpu" else contextlib.nullcontext()
    )
