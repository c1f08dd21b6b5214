"""Ranks that do different things."""

import logging
import os
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Block, Net, net_loss, pair, random, shard, sharded_pair
from parity import assert_same_gradients, backward_both, is_gathered, train_both
from ranks import COLLECTIVE_MODES, DEVICE, ONE_MODE, USUAL_MODES, mesh_of, on_ranks, rank_environment, run_on_ranks
from test_autograd import count_hook_calls
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardwise import RankError, ShardwiseError, replicate
from shardwise.launcher import RankPool

ROUTES = {
    "skips": [(0, 1, 2, 3), (0, 2), (1, 3), ()],
    "repeats": [(0, 0, 1, 0), (0, 1), (1, 1, 1, 1, 1), (2,)],
    "reorders": [(0, 1, 2), (2, 1, 0), (1, 2, 0), (1, 0, 2)],
}


def routed_loss(routes, net, step, rank, **arguments):
    return net_loss(net, step, rank, route=routes[(rank + step) % len(routes)], **arguments)


@pytest.mark.parametrize("kind", ROUTES)
@pytest.mark.parametrize("options", [{}, {"reshard_after_forward": 2}, {"mesh": {"replicate": 2, "shard": 2}}])
@on_ranks(4)
def test_each_rank_takes_its_own_route(rank, kind, options):
    model, plain = sharded_pair(**{key: mesh_of(**value) if key == "mesh" else value for key, value in options.items()})
    calls = count_hook_calls(model)
    train_both(model, plain, partial(routed_loss, ROUTES[kind]))
    assert list(calls.values()) == [3 if kind == "skips" or "blocks.3" not in name else 0 for name in calls]


programs = st.fixed_dictionaries(
    {
        "routes": st.lists(st.lists(st.integers(0, 3), max_size=6), min_size=3, max_size=3),
        "units": st.lists(st.sampled_from(["none", "shard", "keep", "replicate", "parts"]), min_size=4, max_size=4),
        "frozen": st.sets(st.sampled_from(["blocks.0", "blocks.1.up", "blocks.2.down", "stem"]), max_size=3),
        "tied": st.booleans(),
        "syncs_early": st.booleans(),
        "recomputes": st.booleans(),
    }
)


def run_program(routes, units, frozen, tied, syncs_early, recomputes):
    model, plain = pair(Net)
    for net in (model, plain):
        if tied:
            net.blocks[3].up.weight = net.blocks[0].up.weight
        for name in frozen:
            net.get_submodule(name).requires_grad_(False)
    for block, kind in zip(model.blocks, units, strict=True):
        if kind == "replicate":
            replicate(block, bucket_cap_mb=1e-4)
        elif kind != "none":
            shard(*([block.up, block] if kind == "parts" else [block]), reshard_after_forward=kind != "keep")
    shard(model)
    call = partial(checkpoint, use_reentrant=False) if recomputes else lambda block, x: block(x)
    for step in range(2):
        model.set_requires_gradient_sync(syncs_early or step == 1)
        backward_both(model, plain, step, partial(routed_loss, routes, call=call))
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("mode", USUAL_MODES)
@settings(max_examples=int(os.environ.get("SHARDWISE_TEST_PROGRAMS", 40)))
@given(program=programs)
def test_any_program_matches_the_plain_model(mode, program):
    run_on_ranks(3, mode, partial(run_program, **program))


@on_ranks(2, modes=COLLECTIVE_MODES)
def test_serving_another_rank_does_not_pile_up_weights(rank):
    model, plain = sharded_pair(Net, Block, 12)
    counts = []
    for block in model.blocks:
        block.up.register_forward_hook(lambda *_: counts.append(sum(map(is_gathered, model.blocks))))
    train_both(model, plain, partial(routed_loss, [range(12), range(11, -1, -1)]))
    assert max(counts) <= 4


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


@on_ranks(2)
def test_different_models_are_refused(rank):
    model = shard(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4 + rank)))
    with pytest.raises(ShardwiseError, match=r"different models.*'1\.weight'.*\(4, 8\).*rank 1.*\(5, 8\)"):
        model(random(1, 8))


@on_ranks(2, modes=ONE_MODE)
def test_a_rank_that_stays_away_is_named(rank):
    model, plain = sharded_pair()
    train_both(model, plain, steps=1)
    time.sleep(rank)
    with (
        mock.patch("shardwise.channel.base.STALL_REPORT_SECONDS", 0.3),
        mock.patch.object(logging.getLogger("shardwise"), "warning") as warn,
    ):
        net_loss(model, 0, rank)
    if rank == 0:
        assert "for rank 1 while starting the forward of Net" in warn.call_args.args[0]


@pytest.mark.parametrize("channel", ["shared_memory", "gloo"])
def test_a_dead_rank_is_noticed(channel, tmp_path):
    def task():
        model, plain = sharded_pair()
        train_both(model, plain, steps=1)
        if dist.get_rank() == 1:
            os._exit(3)
        with pytest.raises(RankError) as caught:
            net_loss(model, 0, 0)
        (tmp_path / "error").write_text(str(caught.value))

    pool = RankPool(2, DEVICE, lambda rank: {**rank_environment(rank), "SHARDWISE_CHANNEL": channel})
    with mock.patch("shardwise.launcher.pool.GRACE_SECONDS", 5), pytest.raises(RankError, match="Rank 1 exited"):
        pool.run(task)
    assert ("Rank 1 ended" if channel == "shared_memory" else "lost a peer") in (tmp_path / "error").read_text()
