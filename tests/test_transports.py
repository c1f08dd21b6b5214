"""One contract for all transports, and for all channels."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import random, sharded_pair
from parity import train_both
from ranks import DEVICE, ONE_MODE, cpu_only, mesh_of, needs_gpu, on_ranks, run_on_ranks
from torch.testing import assert_close

from shardwise import ShardwiseError
from shardwise.channel import MAX_OUTSTANDING, MESSAGE_BYTES, open_channel, segment
from shardwise.engine.traffic import Traffic
from shardwise.engine.unit import unit_of
from shardwise.layout import Layout
from shardwise.settings import Settings
from shardwise.transport import Packing, Route, WeightsSpec, exchange_for, transport_for
from shardwise.transport.lanes import SideStream

SHAPES = [((60, 9), 0), ((50, 7), 0), ((7, 3), 0), ((1,), 0), ((0, 4), 0), ((2, 6, 5), 1), ((5,), 0)]


def this_device():
    return torch.empty(0, device=DEVICE).device


def open_transport():
    settings, size = Settings.from_environment(), dist.get_world_size()
    transport = transport_for(dist.group.WORLD, this_device(), settings)
    assert transport.name == ("local" if size == 1 else settings.transport or "gloo")
    return transport, [Layout(shape, size, dim) for shape, dim in SHAPES]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(1, 2, 3, threads=True)
def test_gathering_follows_the_shards(rank, dtype):
    transport, layouts = open_transport()
    wholes = [random(*layout.shape, seed=index) for index, layout in enumerate(layouts)]
    shards = [
        layout.shard_of(tensor, rank).contiguous().clone() for layout, tensor in zip(layouts, wholes, strict=True)
    ]
    weights = transport.bind(shards, WeightsSpec(layouts, dtype, this_device()))
    saved_view = None
    for factor, route in zip((1, 2, 4, 8), Route, strict=True):
        weights.start(route)
        weights.wait()
        saved_view = weights.full[0].T if saved_view is None else saved_view  # as autograd keeps one
        assert_close([*weights.full, saved_view], [(w * factor).to(dtype) for w in (*wholes, wholes[0].T)])
        weights.free()
        dist.barrier()
        for shard in shards:
            shard.mul_(2)
        dist.barrier()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("everywhere", [False, True])
@on_ranks(1, 2, 3, threads=True)
def test_reducing_gives_scaled_sums(rank, dtype, everywhere):
    transport, layouts = open_transport()
    if everywhere:
        layouts = [Layout(shape, 1) for shape in [*(layout.shape for layout in layouts), ()]]
    packing, pendings = Packing(layouts, 0 if everywhere else rank, torch.float32), []

    def gradients(step, owner):  # the first is not contiguous
        terms = [random(*layout.shape, seed=100 * step + 10 * owner + i).to(dtype) for i, layout in enumerate(layouts)]
        return [terms[0].T.contiguous().T, *terms[1:]]

    for step in range(4):  # several in flight at once
        pendings.append(
            (transport.all_reduce if everywhere else transport.reduce)(
                gradients(step, rank), packing, 0.25, [Route.FEW_COPIES, Route.FEW_CALLS][step % 2]
            )
        )
    for step, pending in enumerate(pendings):
        terms = zip(*(gradients(step, other) for other in range(transport.size)), strict=True)
        sums = [sum(term.float() for term in each) / 4 for each in terms]
        assert_close(pending(), [layout.shard_of(total, rank) for layout, total in zip(layouts, sums, strict=True)])


@pytest.mark.parametrize("kind", ["shared_memory", "gloo"])
@on_ranks(1, 3, modes=ONE_MODE)
def test_channels_deliver_rounds_in_order(rank, kind):
    channel, size = open_channel([dist.group.WORLD], this_device(), kind), dist.get_world_size()
    assert channel.share("x" * 200 * rank) == ["x" * 200 * other for other in range(size)]
    ahead = [MAX_OUTSTANDING, 1, 3][rank]
    for number in range(60 + ahead):
        if number >= ahead:
            wanted = b"".join(bytes([number - ahead + other]) * MESSAGE_BYTES for other in range(size))
            assert channel.collect("testing") == wanted
        if number < 60:
            channel.post(bytes([number + rank]) * MESSAGE_BYTES)


@cpu_only
@pytest.mark.parametrize("available", [True, False])
def test_shared_memory_is_the_default_if_it_can_be_had(available):
    def task():
        # A threshold of its own keeps this from reusing, or spoiling, another test's transport.
        environment = {"SHARDWISE_TRANSPORT": "", "SHARDWISE_PACK_BELOW_BYTES": str(7 + available)}
        with mock.patch.dict(os.environ, environment), mock.patch.object(segment, "secrets") as secrets:
            secrets.token_hex.return_value = "0" * (16 if available else 300)  # the kernel refuses so long a name
            model, plain = sharded_pair()
            train_both(model, plain)
        return unit_of(model).buckets[0].weights.needs_peers

    assert run_on_ranks(2, "shared_memory", task) == [not available] * 2


@on_ranks(2, modes=ONE_MODE)
def test_a_transport_that_cannot_work_is_refused(rank):
    with pytest.raises(ShardwiseError, match="SHARDWISE_TRANSPORT is local, but the group is 2"):
        transport_for(dist.group.WORLD, this_device(), Settings("local"))
    with mock.patch.dict(os.environ, SHARDWISE_TRANSPORT="pigeon"), pytest.raises(ValueError, match="choose from"):
        Settings.from_environment()


def sleep(*_):
    torch.cuda._sleep(20_000_000)


def before_each_block(model, action):
    for block in model.blocks:
        block.down.register_forward_pre_hook(action)
        block.down.register_full_backward_pre_hook(action)


@needs_gpu
@pytest.mark.parametrize("route", [Route.FEW_COPIES, Route.FEW_CALLS])
@pytest.mark.parametrize("delayed", ["compute", "nccl", "side", "the user's own"])
@on_ranks(2, 4, modes=ONE_MODE)
def test_results_survive_a_slow_stream(rank, delayed, route):
    model, plain = sharded_pair(mesh=mesh_of(replicate=dist.get_world_size() // 2, shard=2))
    start_on_side_stream = SideStream.run

    def hold_up_nccl(*_):  # NCCL's stream waits for the stream that called it
        with torch.cuda.stream(torch.cuda.Stream()):
            sleep()
            for group in groups:
                dist.all_reduce(torch.zeros(1, device=DEVICE), group=group, async_op=True)

    def run_late(lane, start):
        return start_on_side_stream(lane, lambda: sleep() or start())

    groups = model.stem.weight.device_mesh.get_all_groups()
    before_each_block(model, {"nccl": hold_up_nccl, "side": lambda *_: None}.get(delayed, sleep))
    with (
        mock.patch.object(Traffic, "route", property(lambda _: route, lambda *_: None), create=True),
        mock.patch.object(SideStream, "run", run_late if delayed == "side" else start_on_side_stream),
    ):
        train_both(model, plain, steps=1)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if delayed == "the user's own" else None):
            train_both(model, plain, steps=2)
        torch.cuda.synchronize()


@needs_gpu
@on_ranks(2, modes=ONE_MODE)
def test_a_busy_gpu_gets_the_route_with_fewer_copies(rank):
    model, plain = sharded_pair()
    train_both(model, plain, steps=1)
    model.blocks[3].down.register_full_backward_pre_hook(lambda *_: torch.cuda._sleep(400_000_000))
    train_both(model, plain, steps=2)
    assert unit_of(model).tree.schedule._traffic.route is Route.FEW_COPIES


@pytest.mark.parametrize("shape", [(3, 5, 2), (0, 5, 2), (300, 5, 211)])
@on_ranks(2, 3, threads=True)
def test_exchanging_activations(rank, shape):
    exchange = exchange_for(dist.group.WORLD, this_device(), Settings.from_environment())
    terms = [random(*shape, seed=other) for other in range(exchange.size)]
    mine = terms[rank].mT.contiguous().mT
    assert_close(exchange.all_reduce(mine, "a test"), sum(terms))
    for sizes in ([4, 1, 0], [0, 5, 0], [2, 3, 0]):
        sizes = sizes[: exchange.size]
        assert torch.equal(exchange.all_gather(terms[0].split(sizes, 1)[rank], 1, sizes, "a test"), terms[0])
        assert_close(exchange.reduce_scatter(mine, 1, sizes, "a test"), sum(terms).split(sizes, 1)[rank])
    assert torch.equal(mine, terms[rank])
    assert exchange.share_number(7 * rank, "a test") == [7 * other for other in range(exchange.size)]
