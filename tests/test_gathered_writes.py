"""Writes to a gathered weight that are sure to be lost raise."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from models import pair, random, shard, tokens
from parity import train_both
from ranks import DEVICE, ONE_MODE, mesh_of, on_ranks
from torch import nn

from shardwise import ShardwiseError, fully_shard


class Meddling(nn.Linear):
    def forward(self, x, meddles=False):
        if meddles:
            self.weight.data = self.weight.data.clamp(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.parametrize("clean_forwards", [0, 2])
@on_ranks(2)
def test_a_forward_that_replaces_its_weight_raises(rank, clean_forwards):
    model = shard(Meddling(4, 6))
    with mock.patch("shardwise.engine.lost_writes.FORWARDS_PER_CHECK", 2):
        for _ in range(clean_forwards):
            model(random(3, 4))
        for _ in range(2):
            with pytest.raises(ShardwiseError, match="'weight' was changed while it was gathered"):
                model(random(3, 4), meddles=True)


class SetsItselfUp(nn.Linear):
    """As a layer does that takes its scale from the first batch."""

    def forward(self, x):
        self.bias.data.fill_(0.5)
        return super().forward(x)


@on_ranks(2)
def test_a_first_forward_that_writes_in_place_raises(rank):
    model = nn.Sequential(nn.Linear(4, 4), SetsItselfUp(4, 6))
    with torch.no_grad():
        model[0].weight[0, 0] = torch.nan  # which is no change
    with pytest.raises(ShardwiseError, match=r"'1\.bias' was changed while it was gathered|raised an error"):
        shard(model)(random(3, 4))


class Drifting(nn.Linear):
    """As a codebook does that follows its inputs, in training and after a warm-up."""

    calls = warm_up = 0

    def forward(self, x):
        self.calls += 1
        if self.training and self.calls > self.warm_up:
            self.weight.data.mul_(0.9)
        return super().forward(x)


@pytest.mark.parametrize("after", ["evaluation", "warm-up", "other units"])
@on_ranks(2)
def test_writes_in_place_that_begin_in_a_later_forward_raise(rank, after):
    model = shard(nn.Sequential(nn.Linear(4, 4), fully_shard(drifting := Drifting(4, 6))))
    drifting.warm_up = 3 * (after == "warm-up")
    with mock.patch("shardwise.engine.lost_writes.FORWARDS_PER_COMPARISON", 3 if drifting.warm_up else 500):
        model.train(after != "evaluation")
        with mock.patch.object(model, "forward", model[0].forward) if after == "other units" else nullcontext():
            for _ in range(3):
                model(random(3, 4))
        with pytest.raises(ShardwiseError, match=r"'1\.weight' was changed while it was gathered|raised an error"):
            model.train()(random(3, 4))


@on_ranks(2, modes=ONE_MODE)
def test_max_norm_raises_unless_the_weight_is_the_shard(rank):
    with pytest.raises(ShardwiseError, match="was changed while it was gathered"):
        shard(nn.Embedding(8, 4, max_norm=0.1))(tokens(rank))
    model, plain = pair(lambda: nn.Embedding(8, 4, max_norm=0.1))
    shard(model, mesh=mesh_of(others=2, alone=1)["alone"])
    train_both(model, plain, lambda each, step, _: each(tokens(step)).sum(), replica=(0, 1))


@on_ranks(1, 2, modes=ONE_MODE)
def test_a_recurrent_layer_learns(rank):
    def loss(model, step, rank):
        model.flatten_parameters()  # as many models do, and as its own forward does on a GPU
        return model(random(5, 3, 4, seed=100 * step + rank).double())[0].square().mean()

    model, plain = pair(lambda: nn.LSTM(4, 6, num_layers=2).double())
    train_both(shard(model.to(DEVICE)), plain, loss)
