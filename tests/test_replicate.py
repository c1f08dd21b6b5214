"""`replicate`."""

import pytest
import torch
import torch.distributed as dist
from models import MLPb, Net, build, net_loss, pair, random
from parity import assert_same_weights, train_both
from ranks import DEVICE, ONE_MODE, mesh_of, on_ranks
from torch import nn
from torch.distributed.tensor import Replicate

from shardwise import fully_shard, replicate


@pytest.mark.parametrize(
    "options", [{}, {"bucket_cap_mb": 0.001, "find_unused_parameters": True}, {"static_graph": True}]
)
@on_ranks(1, 3)
def test_replicas_start_from_rank_0_and_train_alike(rank, options):
    model, plain = replicate(build(Net, seed=rank), **options), build(Net).to(DEVICE)
    assert all(parameter.placements == (Replicate(),) for parameter in model.parameters())
    assert fully_shard.state(model) is None
    assert_same_weights(model, plain)
    train_both(model, plain)


@on_ranks(2)
def test_buckets_are_reduced_while_backward_runs(rank):
    model = replicate(build(lambda: Net(count=8)), bucket_cap_mb=0.001)
    arrived = []
    last = model.blocks[-1].down.weight
    model.blocks[0].register_full_backward_hook(lambda *_: arrived.append(last.grad is not None))
    net_loss(model, 0, rank).backward()
    assert arrived == [True]


@on_ranks(4, modes=ONE_MODE)
def test_a_group_or_a_mesh_chooses_the_ranks(rank):
    grid = mesh_of(dp=2, tp=2)
    for options, replica in (({"process_group": grid.get_group("dp")}, (rank // 2, 2)), ({"device_mesh": grid}, None)):
        model, plain = pair(Net)
        train_both(replicate(model, **options), plain, replica=replica)


@pytest.mark.parametrize("broadcasts", [None, False])
@on_ranks(2, modes=ONE_MODE)
def test_buffers_follow_rank_0(rank, broadcasts):
    model = replicate(build(MLPb, 8), broadcast_buffers=broadcasts)
    model.buffer.fill_(rank + 1)
    model(random(2, 8))
    assert (model.buffer == (rank + 1 if broadcasts is False else 1)).all()


@on_ranks(2, modes=ONE_MODE)
def test_ignored_modules_and_refused_arguments(rank):
    model = build(Net, seed=rank).to(DEVICE)
    with pytest.raises(TypeError, match="does not support the argument mixed_precision"):
        replicate(model, mixed_precision=object())
    with pytest.raises(ValueError, match="device_id"):
        replicate(model, device_id=torch.device("cuda", 7))
    replicate(model, ignored_modules=[model.head], process_group=dist.group.WORLD)
    net_loss(model, 0, rank).backward()
    assert type(model.head.weight) is nn.Parameter
    assert torch.equal(model.head.weight.cpu(), build(Net, seed=rank).head.weight)
