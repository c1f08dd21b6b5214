"""Writes to a sharded parameter, by way of its views or its `.data`, do what they do to a plain one."""

import copy
import io

import pytest
import torch
from models import MLP, pair, random, shard, split
from parity import assert_same_weights, train_both, whole
from ranks import ONE_MODE, cpu_only, mesh_of, on_ranks
from torch import nn
from torch.testing import assert_close

from shardwise import ShardwiseError

WRITES = """
p[1:5] = 1
p[1:5] += 1
p.data[::2].mul_(2)
p.chunk(3)[1].add_(1)
p.split([1, len(p) - 1])[1].add_(1)
p.narrow(0, 1, 3)[1].zero_()
p[1:5, 1] = 2
p[:, 1:4][2:5, 1:] = 3
p.T[:, 2:5] = 4
p.T[:, 2] = 5
p.diagonal().add_(1)
p[3:5] = p[:2]
nn.init.uniform_(p[1:5])
p.log_normal_()
held = p[1:5]; p.mul_(2); held.add_(1)
p.data = p.data * 0.1
old = p.data; p.data = torch.zeros_like(p); p.data = old
"""


def loss(model, step, rank):
    return model(random(3, 5, seed=100 * step + rank)).square().mean()


def check_writes(model, plain, replica=None):
    train_both(model, plain, loss, steps=1, replica=replica)
    for write in WRITES.strip().splitlines():
        for each in (model, plain):
            torch.manual_seed(0)
            for weight in (each.in_proj.weight, each.out_proj.weight):
                with torch.no_grad():
                    exec(write, {"p": weight, "torch": torch, "nn": nn})
        for got, want in zip(model.parameters(), plain.parameters(), strict=True):
            assert_close(whole(got), want.detach(), msg=write)
    train_both(model, plain, loss, steps=2, replica=replica)


@on_ranks(2)
def test_writes_reach_the_shards(rank):
    model, plain = pair(MLP, 5, 3)
    check_writes(shard(model), plain)


@on_ranks(4, modes=ONE_MODE)
def test_writes_reach_the_shards_on_a_grid(rank):
    grid, (model, plain) = mesh_of(dp=2, tp=2), pair(MLP, 5, 3)
    check_writes(shard(split(model, grid["tp"]), mesh=grid["dp"]), plain, (rank // 2, 2))


@on_ranks(2)
def test_a_hand_written_update_that_spares_some_rows(rank):
    model, plain = pair(MLP, 5, 3)
    shard(model)
    for step in range(2):
        loss(model, step, rank).backward()
        (sum(loss(plain, step, other) for other in range(2)) / 2).backward()
        for parameter in (*model.parameters(), *plain.parameters()):
            parameter.grad[1:4] = 0
            parameter.grad.data = parameter.grad.data * 0.1
            parameter.data, parameter.grad = parameter.data - parameter.grad, None
    assert_same_weights(model, plain)


@on_ranks(2, modes=ONE_MODE)
def test_a_slice_reads_as_any_dtensor(rank):
    model, plain = pair(MLP, 5, 3)
    rows, want = shard(model).in_proj.weight.data[:9], plain.in_proj.weight.data[:9]
    torch.save(rows, file := io.BytesIO())
    for got in (rows, rows * 1, copy.deepcopy(rows), torch.load(io.BytesIO(file.getvalue()))):
        assert type(got.full_tensor()) is torch.Tensor and torch.equal(got.full_tensor(), want)
    with torch.no_grad():
        assert rows.to_local().tolist() == rows.to_local().cpu().numpy().tolist() == want.tolist()
    with torch.inference_mode():
        assert torch.equal(model.in_proj.weight[:9].to_local(), want)
    rows.clone().zero_(), rows.full_tensor().zero_()
    assert_same_weights(model, plain)


@on_ranks(2, modes=ONE_MODE)
def test_data_refuses_a_plain_tensor(rank):
    model, plain = pair(MLP, 5, 3)
    with pytest.raises(ShardwiseError, match="must stay a DTensor"):
        shard(model).in_proj.weight.data = plain.in_proj.weight.data * 2
    assert_same_weights(model, plain)


@cpu_only
@on_ranks(2, modes=ONE_MODE)
def test_noise_is_not_repeated_in_each_shard(rank):
    model, plain = pair(MLP, 5, 3)
    for each in (shard(model), plain):
        torch.manual_seed(0)
        each.in_proj.weight.data.add_(torch.randn_like(each.in_proj.weight))
    assert_same_weights(model, plain)
