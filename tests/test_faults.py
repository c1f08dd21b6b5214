"""What cannot work fails quickly, on every rank, and says why."""

import logging
import math
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import MLP, Block, Net, build, net_loss, on_grid, pair, random, shard, sharded_pair, split
from parity import assert_same_weights, train_both
from ranks import DEVICE, ONE_MODE, line, on_ranks, rank_environment
from torch import nn

import shardwise
from shardwise import ShardwiseError
from shardwise.mesh import job_table
from shardwise.optim import AdamW


@contextmanager
def warnings_logged(then=lambda: None):
    texts = []

    def log(text, *args):
        texts.append(text % args)
        then()

    with mock.patch.object(logging.getLogger("shardwise"), "warning", log):
        yield texts


STARTS = {
    "sharded": lambda model: shard(model)(random(1, 8)),
    "replicated": shardwise.replicate,
    "wrapped": lambda model: shardwise.FullyShardedDataParallel(model.to(DEVICE), sync_module_states=True),
    "split": lambda model: split(model, line()),
}


@pytest.mark.parametrize("how", STARTS)
@on_ranks(2)
def test_different_models_are_refused(rank, how):
    with pytest.raises(ShardwiseError, match=r"different models.*weight'.*\(32, 8\).*rank 1.*\(40, 8\)"):
        STARTS[how](MLP(8, 4 + rank))


@on_ranks(2)
def test_ranks_that_freeze_different_layers_are_refused(rank):
    model, plain = sharded_pair()
    train_both(model, plain, steps=1)
    model.blocks[2].up.requires_grad_(rank == 0)
    with pytest.raises(ShardwiseError, match=r"rank 1 found the frozen 'blocks\.2\.up\.weight'"):
        net_loss(model, 0, rank)
    train_both(model.requires_grad_(True), plain)


@pytest.mark.parametrize("how", ["sharded", "replicated", "split", "assigned"])
@on_ranks(2, modes=ONE_MODE)
def test_an_optimizer_with_old_parameters_is_refused(rank, how):
    model = shard(build(MLP, 8)) if how == "assigned" else build(MLP, 8).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if how == "assigned":
        model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()}, assign=True)
    else:
        STARTS[how](model)
    model(random(3, 8)).sum().backward()
    with pytest.raises(ShardwiseError, match=f"Rank {rank}: the optimizer holds an old .*weight.* after sharding"):
        optimizer.step()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def update(model, optimizer, x, factor):
    model(x).square().mean().backward()
    model.head.weight.grad.to_local()[:1].mul_(factor)  # so that only one rank can see it
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("how", ["fused", "foreach", "offloaded", "grid", "compiled"])
@on_ranks(4)
def test_all_ranks_skip_a_step_that_one_finds_not_finite(rank, how):
    options = {"offload_policy": shardwise.CPUOffloadPolicy()} if how == "offloaded" else {}
    model, plain = pair(Net, Block, 1) if how == "grid" else sharded_pair(Net, Block, 1, **options)
    model = on_grid(model) if how == "grid" else model
    optimizer = AdamW(model.parameters(), lr=0.01, foreach=how == "foreach" or None, max_skipped_steps=2)
    step, x = shardwise.compile(update) if how == "compiled" else update, random(3, 8)
    factors = torch.tensor([1.0, torch.nan if rank == 0 else 1.0], device="cpu" if options else DEVICE)
    with warnings_logged() as said:
        for is_bad in [0, 0, 0, 0, 0, 1, 1, 0, 1, 0, 0, 0]:
            step(model, optimizer, x, factors[is_bad].clone())
        assert len(said) == 3 and "all ranks skipped a step (3 so far)" in said[-1]
        assert how != "compiled" or step.tier == (3 if DEVICE == "cuda" else 1)
        with pytest.raises(ShardwiseError, match="not finite in 3 steps in a row"):
            for _ in range(5):
                step(model, optimizer, x, factors[1].clone())
    reference = torch.optim.AdamW(plain.parameters(), lr=0.01)
    for _ in range(9):
        plain(x).square().mean().backward(), reference.step(), reference.zero_grad()
    assert_same_weights(model, plain)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("make_optimizer", [torch.optim.AdamW, AdamW])
@pytest.mark.parametrize("how", ["sharded", "grid"])
@on_ranks(4, modes=ONE_MODE)
def test_grad_scaler(rank, how, make_optimizer, fused):
    model, plain = pair(Net, Block, 2) if how == "grid" else sharded_pair(Net, Block, 2)
    model = on_grid(model) if how == "grid" else model
    optimizer, scaler = make_optimizer(model.parameters(), 0.01, fused=fused), torch.amp.GradScaler(DEVICE, 1024.0)
    reference = torch.optim.AdamW(plain.parameters(), 0.01)
    for step in range(4):
        scaler.scale(net_loss(model, step, 0)).backward()
        if step == 1 and rank == 3:
            model.blocks[1].up.weight.grad.to_local()[0, 0] = torch.inf
        if step > 1:
            scaler.unscale_(optimizer)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        if step != 1:
            net_loss(plain, step, 0).backward(), reference.step(), reference.zero_grad()
    assert scaler.get_scale() == 512
    assert_same_weights(model, plain)


def dawdle(folder):
    """Until both other ranks have complained."""
    deadline = time.monotonic() + 20
    while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:
        time.sleep(0.02)


@pytest.mark.parametrize("when", ["first", "later"])
@on_ranks(3)
def test_a_rank_that_stays_away_is_named_with_its_place_and_not_killed(rank, when, tmp_path):
    model, plain = sharded_pair()
    if when == "later":
        train_both(model, plain, steps=1)
    else:
        model = shardwise.FullyShardedDataParallel(nn.Identity(), process_group=dist.new_group())
    if watch := job_table().get("watch"):
        watch._asked_at = -math.inf  # or it would wait out the pause after an earlier test's question
    dist.barrier()
    soon = mock.patch("shardwise.channel.watch.STALL_REPORT_SECONDS", 0.5)
    with soon, warnings_logged((tmp_path / str(rank)).touch) as said:
        if rank == 1:
            dawdle(tmp_path)
        model(random(1, 8))
    assert rank == 1 or ("Rank 1 is at" in said[0] and " in dawdle." in said[0] and "waits too" in said[0])


DYING = """
import os, signal, sys, time, torch, torch.distributed as dist, shardwise
from models import sharded_pair, net_loss
from shardwise.mesh import start_process_group
from ranks import DEVICE
store, rank, moment = sys.argv[1], int(sys.argv[2]), sys.argv[3]
start_process_group(DEVICE, store=dist.FileStore(store, 3), rank=rank, world_size=3)
model = sharded_pair()[0]
optimizer = shardwise.optim.AdamW(model.parameters())

def die(*_):
    if rank == 1:
        print(time.time(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

for step in range(10**6):
    if step == 3:
        time.sleep(0.6)  # for the ranks' watches to meet
        model.blocks[2].up.register_full_backward_pre_hook(die if moment == "backward" else lambda *_: None)
    net_loss(model, step, rank).backward()
    optimizer.step()
    if step == 3 and moment == "own collective":
        die()
    dist.all_reduce(total := torch.ones(1, device=DEVICE))
    total.item()
"""


@pytest.mark.parametrize(
    ("moment", "channel"), [("backward", "shared_memory"), ("backward", "gloo"), ("own collective", "gloo")]
)
@pytest.mark.usefixtures("quick_starts")
def test_when_a_rank_dies_all_end_soon_and_name_it(moment, channel, tmp_path, record_property):
    """With no launcher to stop them. The time goes into the JUnit report."""
    settings = {"SHARDWISE_CHANNEL": channel, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    settings |= {"SHARDWISE_TRANSPORT": channel} if DEVICE == "cpu" else {}
    environment = {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", DYING, str(tmp_path / "store"), str(rank), moment],
            env={**environment, **rank_environment(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        outputs = [rank.communicate(timeout=90) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert time.time() - float(outputs[1][0]) < 15  # loose, since the machine may be busy
    for rank in (0, 2):
        assert ranks[rank].returncode != 0 and "Rank 1 ended" in outputs[rank][1], outputs[rank][1]
    record_property("seconds after the death", time.time() - float(outputs[1][0]))
