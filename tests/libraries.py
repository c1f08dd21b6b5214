"""What the tests of the integrations share. Each compares two ranks with the plain library in one process."""

import contextlib
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from parity import whole
from ranks import DEVICE, ONE_MODE, run_on_ranks


@contextlib.contextmanager
def as_a_new_job():
    """Libraries keep state in globals and in the environment, and give each rank of a host its own GPU."""
    own_host = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NODE_RANK": os.environ.get("RANK", "0")}
    with mock.patch.dict(os.environ, own_host if DEVICE == "cuda" and dist.is_initialized() else {}):
        try:
            yield
        finally:
            if state := sys.modules.get("accelerate.state"):
                state.AcceleratorState._reset_state(reset_partial_state=True)
                state.GradientState._reset_state()


def sharded(job, *args, size=2, mode=ONE_MODE[0], **kwargs):
    """Each rank's result."""
    return run_on_ranks(size, mode, lambda: alone(job, *args, **kwargs))


def alone(job, *args, **kwargs):
    with as_a_new_job():
        return job(*args, **kwargs)


def rank_count():
    return dist.get_world_size() if dist.is_initialized() else 1


def weights_of(model):
    return {name: whole(parameter).cpu().clone() for name, parameter in model.named_parameters()}


def pairs(count=16):
    generator = torch.Generator().manual_seed(1)
    return torch.utils.data.TensorDataset(*(torch.randn(count, 8, generator=generator) for _ in range(2)))


def regressor():
    """Its blocks are large enough to become units, and their rows do not split evenly."""
    torch.manual_seed(0)
    blocks = [torch.nn.Sequential(torch.nn.Linear(8, 301), torch.nn.Tanh(), torch.nn.Linear(301, 8)) for _ in range(2)]
    return torch.nn.Sequential(torch.nn.Linear(8, 8), *blocks)


def optimizer_of(kind, parameters):
    """SGD shows a gradient of the wrong scale. With this epsilon, Adam does not magnify rounding."""
    if kind == "sgd":
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)
