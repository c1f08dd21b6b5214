"""The wrapper class with tensor parallelism (behaviours WRAP)."""

import copy
import io

import pytest
import torch
from models import build, pair, random
from parity import adam
from ranks import DEVICE, ONE_MODE, mesh_of, on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

from shardwise import ColwiseParallel, RowwiseParallel, StateDictType, fully_shard, input_reshard, parallelize_module
from shardwise import FullyShardedDataParallel as FSDP
from shardwise.checkpoint import get_optimizer_state_dict, set_optimizer_state_dict


class Even(nn.Module):
    def __init__(self):
        super().__init__()
        self.net1, self.net2, self.net3 = nn.Linear(5, 8), nn.Linear(8, 4), nn.Linear(4, 12)

    def forward(self, x):
        return self.net3(self.net2(self.net1(x).relu()).relu()).relu()


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.net1, self.net2, self.net3 = nn.Linear(5, 10), nn.Linear(10, 15), nn.Linear(15, 30)
        self.net4 = nn.Linear(30, 5)

    def forward(self, x):
        return self.net4(self.net3(self.net2(self.net1(x).relu()).relu()).relu())


def on_grid(model, **options):
    grid = mesh_of(dp=2, tp=2)
    parallelize_module(model, grid["tp"], {"net1": ColwiseParallel(), "net2": RowwiseParallel()})
    return FSDP(model, device_mesh=grid["dp"], **options)


def take_step(model, optimizer, seed=0):
    model(random(4, 5, seed=seed)).sum().backward()
    optimizer.step()


def assert_same_shards(first, second):
    assert type(first) is DTensor and type(second) is DTensor
    assert torch.equal(first.to_local(), second.to_local())
    assert first.device_mesh == second.device_mesh and first.placements == second.placements


@on_ranks(4, modes=ONE_MODE)
def test_wrap_2_a_slice_of_a_larger_mesh_is_tensor_parallel_aware(rank):
    grid = mesh_of(dp=2, tp=2)
    plan = {"net1": ColwiseParallel(), "net2": RowwiseParallel(), "net3": ColwiseParallel()}
    for model in (build(Even), parallelize_module(build(Even), grid["tp"], plan)):
        assert fully_shard.state(FSDP(model, device_mesh=grid["dp"])).tensor_parallel_aware is True
    assert fully_shard.state(FSDP(build(Even), device_mesh=mesh_of(dp=4))).tensor_parallel_aware is False


def compare_summoned(flat, split):
    names = [[name.replace("_fsdp_wrapped_module.", "") for name, _ in m.named_parameters()] for m in (flat, split)]
    assert names[0] == names[1]
    with FSDP.summon_full_params(flat), FSDP.summon_full_params(split):
        for (name, want), (same_name, got) in zip(flat.named_parameters(), split.named_parameters(), strict=True):
            assert name == same_name and type(want) is nn.Parameter
            if name.startswith(("net1", "net2")):
                assert got.device_mesh == mesh_of(dp=2, tp=2)["tp"]
                got = got.redistribute(placements=[Replicate()]).to_local()
            else:
                assert type(got) is nn.Parameter
            assert torch.allclose(got, want)


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("reshards_inputs", [False, True])
@pytest.mark.modes_in_turn
@on_ranks(4)
def test_wrap_3_4_and_5_a_grid_trains_like_a_line(rank, use_orig_params, reshards_inputs):
    flat = FSDP(build(Even), use_orig_params=use_orig_params)
    split = on_grid(build(Even), use_orig_params=use_orig_params)
    if reshards_inputs:
        assert input_reshard(split, mesh_of(dp=2, tp=2)["tp"], 0) is split
    compare_summoned(flat, split)
    optimizers = adam(flat), adam(split)
    for step in range(5):
        batch = random(4, 5, seed=10 * step + rank // 2)
        outputs = flat(batch), split(batch)
        assert_close(*outputs)
        for output, optimizer in zip(outputs, optimizers, strict=True):
            output.sum().backward()
            optimizer.step()
        assert_close(flat(batch), split(batch))
    compare_summoned(flat, split)


@pytest.mark.parametrize("make", [Even, Uneven])
@on_ranks(4, modes=ONE_MODE)
def test_wrap_6_the_sharded_state_dict_is_on_the_whole_grid(rank, make):
    model, plain = pair(make)
    model = on_grid(model, use_orig_params=True)
    FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    state = model.state_dict()
    assert list(state) == list(plain.state_dict())
    for name, value in state.items():
        assert value.device_mesh == mesh_of(dp=2, tp=2) and len(value.placements) == 2
        assert value.placements[0] == (_StridedShard(0, split_factor=2) if "net1" in name else Shard(0))
        assert torch.allclose(value.redistribute(placements=[Replicate()] * 2).to_local(), plain.state_dict()[name])


@pytest.mark.parametrize("make", [Even, Uneven])
@on_ranks(4)
def test_wrap_7_the_sharded_state_dict_can_be_saved_and_loaded(rank, make):
    model = on_grid(build(make), use_orig_params=True)
    FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    torch.save(model.state_dict(), saved := io.BytesIO())
    before = copy.deepcopy(model.state_dict())
    take_step(model, adam(model))
    assert not torch.equal(model.state_dict()["net3.bias"].full_tensor(), before["net3.bias"].full_tensor())
    model.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    after = model.state_dict()
    assert list(after) == list(before)
    for name in before:
        assert_same_shards(after[name], before[name])


@pytest.mark.parametrize("make", [Even, Uneven])
@on_ranks(4)
def test_wrap_8_optimizer_state_by_plain_names(rank, make):
    model, plain = pair(make)
    model = on_grid(model, use_orig_params=True)
    optimizer, plain_optimizer = adam(model), adam(plain)
    take_step(model, optimizer)
    take_step(plain, plain_optimizer)
    before = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
    assert list(before["state"]) == [name for name, _ in plain.named_parameters()]
    for entry, parameter in zip(before["state"].values(), plain.parameters(), strict=True):
        for moment in ("exp_avg", "exp_avg_sq"):
            assert entry[moment].device_mesh == mesh_of(dp=2, tp=2)
            assert_close(entry[moment].full_tensor(), plain_optimizer.state[parameter][moment])
    take_step(model, optimizer, seed=1)
    set_optimizer_state_dict(model, optimizer, copy.deepcopy(before))
    for name, entry in get_optimizer_state_dict(model, optimizer)["state"].items():
        assert entry["step"] == 1 and entry["exp_avg"].device.type == DEVICE
        for moment in ("exp_avg", "exp_avg_sq"):
            assert_same_shards(entry[moment], before["state"][name][moment])


@on_ranks(4, modes=ONE_MODE)
def test_the_full_state_dict_is_whole_over_both_dimensions(rank):
    model, plain = on_grid(build(Uneven, seed=1)), pair(Uneven)[1]
    model.load_state_dict(plain.state_dict())
    assert_close(model.state_dict(), plain.state_dict())
