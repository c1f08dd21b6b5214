"""Mistakes that would make tensor parallelism wrong raise on every rank, and correct programs do not."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import Block, Net, Scaled, build, on_device, random, shard, split_blocks
from parity import ONE_REPLICA, sgd, train_both
from ranks import DEVICE, ONE_MODE, line, mesh_of, on_ranks
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from shardwise import ColwiseParallel, ShardwiseError, parallelize_module


@on_ranks(2)
def test_different_inputs_and_calls_raise_and_training_can_go_on(rank):
    model, plain = on_device(Net)
    split_blocks(model, line())
    for _ in range(2):
        with pytest.raises(ShardwiseError, match=r"different inputs to 'blocks\.0\.up'"):
            model(random(3, 8, seed=rank))
    model(random(3, 8))
    with pytest.raises(ShardwiseError, match=r"Rank 0 is summing .* \(3, 8\) .* rank 1 is summing .* \(400, 8\)"):
        model(random(400 if rank else 3, 8))
    with pytest.raises(ShardwiseError, match=r"'blocks.0.down'.* rank 1 .*'blocks.1.down'"):
        model(random(3, 8), route=[rank])
    train_both(model, plain, replica=ONE_REPLICA)


@on_ranks(2, modes=ONE_MODE)
def test_one_different_token_among_padding_raises(rank):
    table = parallelize_module(nn.Embedding(1000, 4).to(DEVICE), line(), ColwiseParallel())
    ids = torch.full((4, 100), 999, device=DEVICE)
    ids[0, 1] -= rank
    with pytest.raises(ShardwiseError, match="different inputs"):
        table(ids)


@pytest.mark.parametrize("cause", ["head", "labels"])
@on_ranks(2, modes=ONE_MODE)
def test_a_difference_after_the_last_split_layer_raises(rank, cause):
    model = build(Net).to(DEVICE)
    model.head = build(nn.Linear, 8, 5, seed=rank * (cause == "head")).to(DEVICE)
    loss = (split_blocks(model, line())(random(3, 8)) - random(3, 5, seed=rank * (cause == "labels"))).square().mean()
    with pytest.raises(ShardwiseError, match=r"different gradients back to 'blocks\.3\.down'"):
        loss.backward()


@on_ranks(2, modes=ONE_MODE)
def test_ranks_that_part_later_raise_but_not_for_rounding(rank):
    model = split_blocks(build(Net).to(DEVICE), line())
    with mock.patch("shardwise.tensor_parallel.group.FORWARDS_PER_CHECK", 3):
        for _ in range(3):
            model(random(3, 8) * (1 + 1e-3 * rank)).square().mean().backward()
        model.stem.bias.data.add_(rank)
        with pytest.raises(ShardwiseError, match="different inputs"):
            for _ in range(3):
                model(random(3, 8))


@on_ranks(2, modes=ONE_MODE)
def test_selective_checkpointing_does_not_see_the_checks(rank):
    class Summing(Block):
        def forward(self, x):
            return super().forward(x) * x.sum(-1, keepdim=True).tanh()

    def contexts():
        def policy(context, operator, *args, **kwargs):
            return CheckpointPolicy.MUST_SAVE if "sum" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

        return create_selective_checkpoint_contexts(policy)

    def loss(model, step, rank):
        output = model(
            random(3, 8), call=lambda block, x: checkpoint(block, x, use_reentrant=False, context_fn=contexts)
        )
        return output.square().mean()

    model, plain = on_device(Net, Summing, 1)
    train_both(split_blocks(model, line()), plain, loss, steps=1, replica=ONE_REPLICA)


@pytest.mark.parametrize("sums_by_hand", [False, True])
@on_ranks(2, modes=ONE_MODE)
def test_a_step_on_part_of_a_gradient_raises(rank, sums_by_hand):
    model, plain = on_device(Net, Scaled, 1)
    slope = split_blocks(model, line()).blocks[0].slope.weight
    if sums_by_hand:
        slope.register_post_accumulate_grad_hook(lambda parameter: dist.all_reduce(parameter.grad))
        return train_both(model, plain, replica=ONE_REPLICA)
    model(random(3, 8)).square().mean().backward()
    with pytest.raises(ShardwiseError, match=r"An unsplit parameter of shape \(1,\) .* 'blocks\.0\.down'"):
        sgd(model).step()
    assert slope.item() == 0.25


@on_ranks(2, modes=ONE_MODE)
def test_so_does_one_in_a_sharded_model(rank):
    grid = mesh_of(dp=1, tp=2)
    model = shard(split_blocks(build(Net, Scaled, 1), grid["tp"]), mesh=grid["dp"])
    model(random(3, 8)).square().mean().backward()
    with pytest.raises(ShardwiseError, match="An unsplit parameter"):
        sgd(model).step()
