"""`save`, `async_save` and `load`."""

import copy
import json
import math
import os
import random as python_random
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from models import LM, Net, build, net_loss, on_grid, pair, random, shard, sharded_pair
from parity import ONE_REPLICA, adam, assert_same_weights, train_both, whole
from ranks import DEVICE, ONE_MODE, mesh_of, on_ranks, pool_of, run_on_ranks
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import shardwise
from shardwise.channel import open_mailbox
from shardwise.checkpoint import CheckpointError, PerRank, RandomState, async_save, load, save, saving
from shardwise.checkpoint.folders import claimed
from shardwise.checkpoint.index import INDEX_NAME, Cutting, commit, read_index
from shardwise.checkpoint.party import Party
from shardwise.cli import main

FIXTURE = Path(__file__).parent / "checkpoint_format_1"


LAYOUTS = {  # how to distribute a model, and this rank's share of the data
    "sharded": (lambda model: shard(*model.blocks, model), lambda rank: (rank, 4)),
    "grid": (on_grid, lambda rank: (rank // 2, 2)),
    "hybrid": (lambda model: shard(model, mesh=mesh_of(replicate=2, shard=2)), lambda rank: (rank, 4)),
    "offloaded": (lambda model: shard(model, offload_policy=shardwise.CPUOffloadPolicy()), lambda rank: (rank, 4)),
    "plain": (lambda model: model if model.stem.weight.is_meta else model.to(DEVICE), lambda rank: ONE_REPLICA),
}


@pytest.mark.parametrize("on_meta", [False, True])
@on_ranks(4, modes=ONE_MODE)
def test_a_run_goes_on_through_every_layout(rank, on_meta, tmp_path):
    plain = pair(Net)[1]
    optimizers = {plain: adam(plain)}
    for number, (distribute, replica) in enumerate([*LAYOUTS.values(), LAYOUTS["grid"]]):
        with torch.device("meta" if on_meta and number else "cpu"):
            model = distribute(build(Net, seed=number))
        state = {"model": model, "optim": optimizers.setdefault(model, adam(model)), "steps": None}
        if number:
            load(state, checkpoint_id=tmp_path)
            assert state["steps"] == number
        train_both(model, plain, steps=1, make_optimizer=optimizers.get, replica=replica(rank))
        save({**state, "steps": number + 1}, checkpoint_id=tmp_path)
    assert len(list(tmp_path.iterdir())) == 5


def test_one_process_reads_what_ranks_saved_with_ties_and_replicas_stored_once(tmp_path):
    def job():
        save({"model": shard(build(LM), mesh=mesh_of(replicate=2, shard=2)).state_dict()}, checkpoint_id=tmp_path)

    run_on_ranks(4, ONE_MODE[0], job)
    load({"model": (model := build(LM, seed=1))}, checkpoint_id=tmp_path)
    assert_close(model.state_dict(), build(LM).state_dict(), rtol=0, atol=0)
    stored = [part for path in tmp_path.glob("*.safetensors") for part in safetensors.torch.load_file(path).values()]
    assert sum(map(torch.numel, stored)) == sum(map(torch.numel, model.parameters()))


@pytest.mark.parametrize("in_background", [False, True])
@on_ranks(2)
def test_a_resumed_run_is_bit_for_bit_the_same(rank, in_background, tmp_path):
    def start(seed):
        model = shard(build(Net, seed=seed))
        optimizer = shardwise.optim.AdamW(model.parameters())
        torch.manual_seed(seed + rank), np.random.seed(seed + rank), python_random.seed(seed + rank)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return {"model": model, "optim": optimizer, "lr": scheduler, "random": RandomState(), "at": PerRank(rank)}

    def train(state):
        for _ in range(2):
            noise = torch.rand((), device=DEVICE) + np.random.rand() + python_random.random()
            (net_loss(state["model"], state["at"].value, rank) * noise).backward()
            state["optim"].step(), state["optim"].zero_grad(), state["lr"].step()
            state["at"].value += 2
        return [whole(parameter) for parameter in state["model"].parameters()]

    train(unbroken := start(0))
    future = (async_save if in_background else save)(unbroken, checkpoint_id=tmp_path)
    wanted = train(unbroken)
    assert not in_background or future.result() is None
    load(resumed := start(50), checkpoint_id=tmp_path)
    assert_close(train(resumed), wanted, rtol=0, atol=0)


@on_ranks(4, modes=ONE_MODE)
def test_each_rank_gets_its_own_buffers_back_on_the_same_layout(rank, tmp_path):
    def normed(**options):
        model = nn.Sequential(nn.BatchNorm1d(4))
        model.register_buffer("table", torch.ones(100_000))
        return shard(model, **options)

    (saved := normed())(random(5, 4, seed=rank))
    save({"model": saved}, checkpoint_id=tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.1 * saved.table.nbytes
    load({"model": (same := normed())}, checkpoint_id=tmp_path)
    load({"model": (other := normed(mesh=mesh_of(replicate=2, shard=2)))}, checkpoint_id=tmp_path)
    assert torch.equal(same[0].running_mean, saved[0].running_mean)
    assert_close(other[0].running_mean, 0.1 * random(5, 4, seed=0).mean(0))


def test_random_shapes_types_and_layouts(tmp_path):
    placements = st.lists(st.integers(-1, 2), min_size=2, max_size=2)
    dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8])

    @given(st.lists(st.integers(0, 6), min_size=3, max_size=3), dtypes, placements, placements)
    def check(shape, dtype, before, after):
        def job():
            full = torch.arange(math.prod(shape), device=DEVICE).view(shape).to(dtype)

            def spread(tensor, dims):
                layout = [Shard(dim) if dim >= 0 else Replicate() for dim in dims]
                return distribute_tensor(tensor, mesh_of(dp=2, tp=2), layout, src_data_rank=None)

            save({"x": spread(full, before)}, checkpoint_id=tmp_path)
            load({"x": (target := spread(torch.zeros_like(full), after))}, checkpoint_id=tmp_path)
            assert torch.equal(target.to_local(), spread(full, after).to_local())

        run_on_ranks(4, ONE_MODE[0], job)

    check()


def test_a_rank_of_a_thousand_finds_its_parts_without_looking_at_the_others():
    cutting = Cutting("x", (10_000, 7), (1024,), [(0, 0)])
    assert list(cutting.parts_in((range(25, 35), range(7)))) == [(p, cutting.box_at([p])) for p in (2, 3)]


def plain_data():
    return {
        "numbers": [1, 2.5, math.inf, None, True, 2**80],
        "nested": {3: ("a", b"\0\xff"), "3": Counter({1: 2}), "a.b": {4, 5}},
        "array": np.arange(3, dtype=np.uint32),
        "tensors": [torch.tensor(True), torch.zeros(0, 2), torch.arange(6.0).view(2, 3).t().bfloat16()],
    }


def blank_data():
    tensors = [torch.zeros_like(tensor) for tensor in plain_data()["tensors"]]
    return {"numbers": None, "nested": None, "array": None, "tensors": tensors}


def assert_is_plain_data(state):
    wanted = plain_data()
    assert_close([state.pop(key) for key in ("tensors", "array")], [wanted.pop(key) for key in ("tensors", "array")])
    assert state == wanted and type(state["nested"]["3"]) is Counter


def test_plain_data_needs_no_pickle(tmp_path):
    save(plain_data(), checkpoint_id=tmp_path)
    load(state := blank_data(), checkpoint_id=tmp_path)
    assert_is_plain_data(state)
    loop = {}
    loop["again"] = loop
    for bad, message in [
        (print, "'x' is a builtin.* only pickle"),
        (loop, "nested"),
        (torch.eye(2).to_sparse(), "sparse"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            save({"x": bad}, checkpoint_id=tmp_path)


def fixture_state():
    mesh, rank = mesh_of("cpu", dp=2, tp=2), dist.get_rank()
    cut = distribute_tensor(torch.arange(35.0).view(5, 7), mesh, [Shard(0), Shard(1)])
    copied = distribute_tensor(torch.arange(3), mesh, [Replicate(), Shard(0)])
    return {**plain_data(), "cut": cut, "tied": cut, "copied": copied, "own": PerRank([rank, torch.full((2,), rank)])}


def test_format_1_still_opens():
    state = {**blank_data(), "cut": None, "tied": None, "copied": None}
    load(state, checkpoint_id=FIXTURE, partial=True)
    assert_close([state.pop(key) for key in ("cut", "tied")], [torch.arange(35.0).view(5, 7)] * 2)
    assert torch.equal(state.pop("copied"), torch.arange(3))
    assert_is_plain_data(state)

    def job():
        load({"own": (own := PerRank())}, checkpoint_id=FIXTURE, partial=True)
        return own.value[0], own.value[1].tolist()

    assert run_on_ranks(4, ONE_MODE[0], job) == [(rank, [rank] * 2) for rank in range(4)]


def test_the_commands(tmp_path, capsys):
    assert main(["checkpoint", "inspect", str(FIXTURE)]) == main(["checkpoint", "verify", str(FIXTURE)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"cut: F32 [5, 7]", "own: (per rank)", "nested.a.b: [4, 5]"} <= set(lines) and lines[-1].endswith("intact.")
    flip(next(shutil.copytree(FIXTURE, tmp_path / "copy").glob("*-2.safetensors")), -1)
    assert main(["checkpoint", "verify", str(tmp_path / "copy")]) == 1
    assert "-2.safetensors is damaged" in capsys.readouterr().err


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def edit_index(folder, old, new):
    (folder / INDEX_NAME).write_text((folder / INDEX_NAME).read_text().replace(old, new, 1))


DAMAGE = {  # each takes the folder and rank 1's file
    "a flipped bit": (lambda folder, file: flip(file, -1), "fails its checksum"),
    "a flipped header": (lambda folder, file: flip(file, 40), "header fails"),
    "truncation": (lambda folder, file: os.truncate(file, 100), "has 100 bytes"),
    "a missing file": (lambda folder, file: file.unlink(), r"-1.safetensors is missing"),
    "a changed index": (lambda folder, file: edit_index(folder, "0.01", "0.02"), "index.json is damaged"),
    "no index": (lambda folder, file: (folder / INDEX_NAME).unlink(), "holds no shardwise.index.json"),
    "a newer format": (lambda folder, file: edit_index(folder, '"format": 1', '"format": 2'), "Upgrade shardwise"),
    "a way out": (lambda folder, file: commit(folder, "0" * 16, {**read_index(folder), "token": "/../x"}), "outside"),
}


@pytest.mark.parametrize("what", DAMAGE)
@on_ranks(2, modes=ONE_MODE)
def test_damage_raises_on_all_ranks_and_changes_nothing(rank, what, tmp_path):
    saved = shard(build(Net, seed=1))
    net_loss(saved, 0, rank).backward()
    (optimizer := adam(saved)).step()
    save({"model": saved, "optim": optimizer}, checkpoint_id=tmp_path)
    if rank == 0:
        DAMAGE[what][0](tmp_path, next(tmp_path.glob("*-1.safetensors")))
    dist.barrier()
    model, plain = sharded_pair()
    with pytest.raises(CheckpointError, match=DAMAGE[what][1]):
        load({"model": model, "optim": (optimizer := adam(model))}, checkpoint_id=tmp_path)
    assert_same_weights(model, plain)
    assert not optimizer.state


@on_ranks(2, modes=ONE_MODE)
def test_a_checkpoint_of_another_model_loads_only_when_asked(rank, tmp_path):
    save({"model": (saved := shard(build(Net, seed=1))), "own": PerRank(rank)}, checkpoint_id=tmp_path)

    def wider():
        (net := Net()).head = nn.Linear(8, 6)
        return net

    for make, message in [
        (lambda: Net(count=2), "has 'model.blocks.2.down.bias'"),
        (lambda: Net(count=5), "lacks 'model.blocks.4.up.weight'"),
        (wider, r"'model.head.weight' has the shape \(5, 8\) in the checkpoint, but \(6, 8\)"),
    ]:
        model, plain = sharded_pair(make)
        with pytest.raises(CheckpointError, match=message):
            load({"model": model, "own": PerRank()}, checkpoint_id=tmp_path)
        assert_same_weights(model, plain)
    load({"model": (model := shard(Net(count=5)))}, checkpoint_id=tmp_path, partial=True)
    assert torch.equal(whole(model.head.weight), whole(saved.head.weight))


@on_ranks(2, modes=ONE_MODE)
def test_ranks_may_hold_different_stages(rank, tmp_path):
    stage = nn.ModuleDict({f"stage{rank}": build(nn.Linear, 2, 3, seed=rank)})
    save({"model": stage, "optim": adam(stage)}, checkpoint_id=tmp_path)
    swapped = nn.ModuleDict({f"stage{1 - rank}": nn.Linear(2, 3)})
    load({"model": swapped, "optim": (optimizer := torch.optim.Adam(swapped.parameters()))}, checkpoint_id=tmp_path)
    assert optimizer.param_groups[0]["lr"] == 0.01
    assert torch.equal(swapped[f"stage{1 - rank}"].weight, build(nn.Linear, 2, 3, seed=1 - rank).weight)


@on_ranks(2, modes=ONE_MODE)
def test_an_object_with_sharded_state(rank, tmp_path):
    class Average:
        def __init__(self, model):
            self.weights = copy.deepcopy(model.state_dict())

        def state_dict(self):
            return self.weights

        def load_state_dict(self, state):
            self.weights = state

    save({"average": (saved := Average(shard(build(Net))))}, checkpoint_id=tmp_path)
    load({"average": (loaded := Average(shard(build(Net, seed=1))))}, checkpoint_id=tmp_path)
    assert_close(*([value.to_local() for value in each.weights.values()] for each in (loaded, saved)))


def dying_at(count):
    """Kills this process just before its `count`-th change to the disk."""
    counter, lock = iter(range(10**6)), threading.Lock()

    def guarded(function):
        def call(*args, **kwargs):
            with lock:
                if next(counter) == count:
                    os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    for name in ("pwrite", "fsync", "replace", "unlink"):
        setattr(os, name, guarded(getattr(os, name)))


def test_a_rank_that_is_killed_at_any_step_leaves_the_old_checkpoint_or_the_new(tmp_path):
    """Each attempt runs in forks of the ranks, which share their channel's memory, so no rank has to start again."""

    def state(value):
        mesh = mesh_of("cpu", dp=2)
        return {"x": distribute_tensor(torch.full((4,), value), mesh, [Shard(0)], src_data_rank=None), "value": value}

    def attempt(victim, count):
        save(state(1.0), checkpoint_id=tmp_path)
        mailbox, new = open_mailbox([dist.group.WORLD], torch.device("cpu")), state(2.0)
        if not (child := os.fork()):
            try:
                mailbox._pids = mailbox.share(os.getpid())
                if dist.get_rank() == victim:
                    dying_at(count)
                saving._Plan(Party(mailbox), new, tmp_path, copies=False).write()
            finally:
                os._exit(0)
        return os.WIFSIGNALED(os.waitpid(child, 0)[1])

    (tmp_path / "notes.txt").write_text("mine")
    outcomes = []
    for victim in range(2):
        for count in range(99):
            was_killed = any(pool_of(2).run(lambda victim=victim, count=count: attempt(victim, count)))
            load(found := {"x": None, "value": None}, checkpoint_id=tmp_path)
            assert found["x"].tolist() == [found["value"]] * 4 and (was_killed or found["value"] == 2)
            outcomes += [(victim, found["value"])] * was_killed
            if not was_killed:
                break
    assert set(outcomes) == {(0, 1), (0, 2), (1, 1)} and len(outcomes) > 10
    assert len(list(tmp_path.iterdir())) == 4 and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("asks", [True, False])
@on_ranks(2, modes=ONE_MODE)
def test_a_failed_background_save_is_raised_once_on_all_ranks(rank, asks, tmp_path):
    save({"x": (x := random(3))}, checkpoint_id=tmp_path)
    with mock.patch("os.pwrite", side_effect=OSError("No space left")) if rank else nullcontext():
        future = async_save({"x": x + 1}, checkpoint_id=tmp_path)
        with pytest.raises(CheckpointError, match=r"Rank 1: .*No space left"):
            future.result() if asks else save({"x": x + 2}, checkpoint_id=tmp_path)
    load(state := {"x": torch.zeros_like(x)}, checkpoint_id=tmp_path)
    assert torch.equal(state["x"], x) and len(list(tmp_path.iterdir())) == 3


def test_a_background_save_with_no_room_for_a_copy_waits(tmp_path):
    x = torch.ones(1 << 20)
    with mock.patch("shardwise.checkpoint.saving.host_available", return_value=0):
        assert async_save({"x": x}, checkpoint_id=tmp_path).done()
    load(state := {"x": x.zero_()}, checkpoint_id=tmp_path)
    assert state["x"].eq(1).all()


@pytest.mark.usefixtures("quick_starts")
def test_a_failed_background_save_fails_the_process(tmp_path):
    (blocked := tmp_path / "file").touch()
    code = f"import shardwise; shardwise.checkpoint.async_save({{'x': 1}}, checkpoint_id={json.dumps(str(blocked))})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and "CheckpointError" in done.stderr


def test_two_jobs_cannot_save_to_one_folder_at_once(tmp_path):
    with claimed(tmp_path), pytest.raises(CheckpointError, match="Another job"):
        save({"x": 1}, checkpoint_id=tmp_path)
