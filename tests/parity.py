"""Compares a sharded model with a plain one that runs every rank's batch."""

import torch
import torch.distributed as dist
from models import net_loss
from ranks import DEVICE
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

from shardwise.checkpoint.names import parameter_names
from shardwise.engine.unit import unit_of

ONE_REPLICA = (0, 1)  # all ranks work on the same batch


def whole(tensor):
    if isinstance(tensor, DTensor):
        tensor = tensor.detach().to(DEVICE).full_tensor()
    return None if tensor is None else tensor.detach()


def assert_same(got, want):
    """Where it can, each rank checks only its own part, since a collective for each tensor is most of a test's time."""
    if want is None or not isinstance(got, DTensor) or {*map(type, got.placements)} - {Shard, Replicate}:
        return assert_close(whole(got), want)
    assert got.shape == want.shape
    mesh = got.device_mesh
    for dim, placement in enumerate(got.placements):
        if isinstance(placement, Shard):  # by the place in the group, as `full_tensor` goes, not in the mesh
            chunks, index = want.chunk(mesh.size(dim), placement.dim), mesh.get_local_rank(dim)
            want = chunks[index] if index < len(chunks) else want.narrow(placement.dim, 0, 0)
    with torch.no_grad():
        assert_close(got.to_local().to(DEVICE), want)


def matched(model, plain):
    assert list(parameter_names(model).values()) == [name for name, _ in plain.named_parameters()]
    return zip(model.parameters(), plain.parameters(), strict=True)


def assert_same_weights(model, plain):
    for got, want in matched(model, plain):
        assert_same(got, want.detach())


def assert_same_gradients(model, plain):
    for got, want in matched(model, plain):
        assert_same(got.grad, want.grad)


def sgd(model):
    """Unlike Adam, it shows a gradient of the wrong scale."""
    return torch.optim.SGD(model.parameters(), lr=0.1)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def backward_both(model, plain, step=0, loss=net_loss, replica=None):
    """`replica` is this rank's data-parallel index and their number; by default each rank is one."""
    rank, count = replica or (dist.get_rank(), dist.get_world_size())
    got = loss(model, step, rank)
    got.backward()
    wanted = [loss(plain, step, other) for other in range(count)]
    for want in wanted:
        (want / count).backward()
    assert_close(got, wanted[rank])


def train_both(model, plain, loss=net_loss, steps=3, make_optimizer=sgd, replica=None):
    optimizers = make_optimizer(model), make_optimizer(plain)
    for step in range(steps):
        backward_both(model, plain, step, loss, replica)
        assert_same_gradients(model, plain)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain)


def is_gathered(module):
    """Whether the module's full weights take up memory, or are on their way. Only meaningful where gathering copies."""
    buckets = unit_of(module).buckets
    return any(bucket.fresh or bucket.weights.full[0].untyped_storage().nbytes() for bucket in buckets)
