"""Ranks with different numbers of batches."""

import pytest
import torch
from models import Block, Net, net_loss, pair, random, sharded_pair
from parity import assert_same_weights, train_both
from ranks import ONE_MODE, on_ranks

import shardwise
from shardwise.engine.unit import unit_of

COUNTS = [7, 0, 6]


def trainer(net):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def update(net, optimizer, batches, divisor=1):
    for batch in batches:
        (net(batch).square().mean() / divisor).backward()
    shardwise.clip_grad_norm_(net.parameters(), 0.3)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("how", ["sharded", "by those left", "replicated", "static", "compiled"])
@on_ranks(3)
def test_a_rank_that_has_run_out_adds_nothing_and_keeps_in_step(rank, how):
    model, plain = pair(Net) if how == "replicated" else sharded_pair()
    if how == "replicated":
        shardwise.replicate(model)
    model.set_static_graph(how == "static")
    counts = [9, 7, 8] if how == "compiled" else COUNTS  # long enough to replay first
    data = [[random(3, 8, seed=10 * r + step) for step in range(count)] for r, count in enumerate(counts)]
    (optimizer, scheduler), repeats = trainer(model), []
    step = shardwise.compile(update) if how == "compiled" else update
    with shardwise.join(iter(data[rank]), divide_by_initial_world_size=how != "by those left") as batches:
        for batch in batches:
            step(model, optimizer, [batch])
            scheduler.step()
            repeats.append(batches.is_repeat)
    assert repeats == [number >= counts[rank] for number in range(max(counts))]

    optimizer, scheduler = trainer(plain)
    for number in range(max(counts)):
        present = [own[number] for own in data if number < len(own)]
        update(plain, optimizer, present, len(present) if how == "by those left" else 3)
        scheduler.step()
    assert_same_weights(model, plain)
    train_both(model, plain)


@on_ranks(2)
def test_a_repeating_rank_does_not_hold_up_the_reduces(rank):
    model, held = sharded_pair(Net, Block, 12)[0], []

    def count(*_):
        held.append(sum(bool(unit_of(block).buckets[0].gradients.unreduced) for block in model.blocks))

    model.blocks[0].up.register_full_backward_pre_hook(count)
    for step in shardwise.join(range(3 - 2 * rank)):
        net_loss(model, step, rank).backward()
    assert len(held) == 3 and max(held) <= 3


@on_ranks(2, modes=ONE_MODE)
def test_it_can_raise_instead(rank):
    with pytest.raises(shardwise.ShardwiseError, match="Rank 1 ran out"):
        list(shardwise.join(range(3 - rank), throw_on_early_termination=True))
    with pytest.raises(TypeError, match="takes the batches"):
        shardwise.join([Net()])
