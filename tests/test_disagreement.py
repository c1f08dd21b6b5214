"""Ranks that do different things."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from models import Net, net_loss, random, sharded_pair
from parity import train_both
from ranks import mesh_of, on_ranks
from test_autograd import count_hook_calls
from torch import nn
from torch.testing import assert_close

from shardwise import RankError, ShardwiseError

ROUTES = {
    "skips": [(0, 1, 2, 3), (0, 2), (1, 3), ()],
    "repeats": [(0, 0, 1, 0), (0, 1), (1, 1, 1, 1, 1), (2,)],
    "reorders": [(0, 1, 2), (2, 1, 0), (1, 2, 0), (1, 0, 2)],
}


def routed_loss(routes, net, step, rank, **arguments):
    return net_loss(net, step, rank, route=routes[(rank + step) % len(routes)], **arguments)


@pytest.mark.parametrize("kind", ROUTES)
@pytest.mark.parametrize("options", [{}, {"reshard_after_forward": 2}, {"mesh": {"replicate": 2, "shard": 2}}])
@pytest.mark.modes_in_turn
@on_ranks(4)
def test_each_rank_takes_its_own_route(rank, kind, options):
    model, plain = sharded_pair(**{key: mesh_of(**value) if key == "mesh" else value for key, value in options.items()})
    calls = count_hook_calls(model)
    train_both(model, plain, partial(routed_loss, ROUTES[kind]))
    assert list(calls.values()) == [3 if kind == "skips" or "blocks.3" not in name else 0 for name in calls]


class Looping(Net):
    def generate(self, x, length):
        for _ in range(length):
            x = torch.cat([self(x), x[:, :3]], dim=1)
        return x


@on_ranks(3)
def test_generate_ends_at_different_lengths(rank):
    model, plain = sharded_pair(Looping)
    with torch.no_grad():
        assert_close(model.generate(random(1, 8), 3 * rank), plain.generate(random(1, 8), 3 * rank))
    train_both(model, plain)


@on_ranks(2)
def test_two_models_in_one_backward_and_one_inside_another(rank):
    (first, plain_first), (second, plain_second) = sharded_pair(), sharded_pair()

    def loss(nets, step, index):
        outer, inner = nets
        call = lambda block, x: block(x) + inner(x, route=[index]).sum() / 9  # noqa: E731
        return net_loss(outer, step, index, route=(0, 1)[: index + 1], call=call) + net_loss(inner, step, index)

    train_both(nn.ModuleList([first, second]), nn.ModuleList([plain_first, plain_second]), loss)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks(2)
def test_an_error_on_one_rank_reaches_all_and_training_goes_on(rank, phase):
    model, plain = sharded_pair()
    train_both(model, plain, steps=1)

    def explode(*_):
        raise ZeroDivisionError

    up = model.blocks[2].up
    register = up.register_forward_hook if phase == "forward" else up.register_full_backward_pre_hook
    handle = register(explode if rank == 1 else lambda *_: None)
    with pytest.raises(ZeroDivisionError) if rank == 1 else pytest.raises(RankError, match="Rank 1 raised an error"):
        net_loss(model, 0, rank).backward()
    handle.remove()
    dist.barrier()  # nobody is left waiting for the rank that failed
    if phase == "forward":
        model.reset_iter_state()  # allowed, but not needed
    model.zero_grad()
    train_both(model, plain)


@on_ranks(2)
def test_ranks_in_different_calls_are_told_so(rank):
    model, plain = sharded_pair()
    loss = net_loss(model, 0, rank)
    with pytest.raises(ShardwiseError, match=r"rank 0 began a backward; rank 1 began a forward"):
        net_loss(model, 0, rank) if rank else loss.backward()
    train_both(model, plain)


@on_ranks(2)
def test_ranks_that_disagree_on_syncing_are_told_so(rank):
    model, plain = sharded_pair()
    model.set_requires_gradient_sync(rank == 0)
    with pytest.raises(ShardwiseError, match=r"Ranks 0, 1 disagree on whether to synchronize .* 'blocks\.3'"):
        net_loss(model, 0, rank).backward()
    model.set_requires_gradient_sync(True)
    train_both(model, plain)
