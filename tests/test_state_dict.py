"""State dicts of sharded models (behaviours STATE)."""

import copy
import io

import pytest
import torch
from models import LM, MLP, Net, build, net_loss, pair, random, shard, sharded_pair, split, stack
from parity import assert_same_weights, train_both
from ranks import DEVICE, mesh_of, on_ranks
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.testing import assert_close

import shardwise


def nested_models(**options):
    for width in (2, 3, 4, 5):
        model = build(lambda d: nn.Sequential(MLP(d), nn.Sequential(MLP(d), nn.Linear(d, d)), MLP(d)), width)
        sizes = [parameter.size() for parameter in model.parameters()]
        yield width, sizes, shard(*model, model, **options)


@pytest.mark.parametrize("reshard", [None, False])
@pytest.mark.parametrize("after_a_step", [False, True])
@pytest.mark.modes_in_turn
@on_ranks(2, 4)
def test_state_1_and_2_entries_alias_the_shards_and_load_in_place(rank, reshard, after_a_step):
    for width, sizes, model in nested_models(reshard_after_forward=reshard):
        if after_a_step:
            model(random(2, width)).sum().backward()
        check_entries(rank, model, sizes)


@pytest.mark.parametrize("after_a_step", [False, True])
@pytest.mark.modes_in_turn
@on_ranks(2, 4)
def test_state_4_the_same_holds_for_a_split_model(rank, after_a_step):
    grid = mesh_of(dp=2, tp=torch.distributed.get_world_size() // 2)
    for width in (2, 3, 4, 5):
        model = build(stack, 3, width)
        sizes = [parameter.size() for parameter in model.parameters()]
        shard(*(split(block, grid["tp"]) for block in model), model, mesh=grid["dp"])
        if after_a_step:
            model(random(2, width)).sum().backward()
        check_entries(rank, model, sizes)


def check_entries(rank, model, sizes):
    state, parameters = model.state_dict(), dict(model.named_parameters())
    assert list(state) == list(parameters)
    for (name, parameter), size in zip(parameters.items(), sizes, strict=True):
        assert isinstance(state[name], DTensor) and isinstance(parameter, nn.Parameter) and parameter.size() == size
        assert state[name].to_local().data_ptr() == parameter.to_local().data_ptr()

    before = {name: (p.to_local().clone(), p.to_local().data_ptr()) for name, p in parameters.items()}
    changed = {name: entry.clone().fill_(42 + rank) for name, entry in state.items()}
    assert all(torch.equal(p.to_local(), before[name][0]) for name, p in model.named_parameters())
    model.load_state_dict(changed)
    for name, parameter in model.named_parameters():
        assert (parameter.to_local() == 42 + rank).all() and parameter.to_local().data_ptr() == before[name][1]


@on_ranks(2, 4)
def test_state_3_a_forward_without_backward_changes_nothing(rank):
    for width, _, model in nested_models(reshard_after_forward=False):
        before = copy.deepcopy(model.state_dict())
        model(random(2, width))
        after = model.state_dict()
        assert list(after) == list(before)
        assert all(torch.equal(after[name].to_local(), before[name].to_local()) for name in before)


@on_ranks(2, 4)
def test_state_5_load_offloaded_parameters_one_at_a_time(rank):
    def make():
        return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))

    plain = build(make).to(DEVICE)
    with torch.device("meta"):
        model = make()
    shard(*model, model, offload_policy=shardwise.CPUOffloadPolicy(pin_memory=True))
    for name, entry in model.state_dict().items():
        value = distribute_tensor(plain.get_parameter(name).detach(), entry.device_mesh, entry.placements)
        model.load_state_dict({name: value}, assign=True, strict=False)
    assert_close(model(random(4, 4)), plain(random(4, 4)))
    for entry in model.state_dict().values():
        assert entry.device.type == "cpu" and entry.to_local().is_pinned() == (DEVICE == "cuda")


@on_ranks(2, threads=True)
def test_state_6_full_tensors_match_the_plain_model(rank):
    model, plain = pair(LM)
    kept = {}
    for name, entry in shard(*model.blocks, model).state_dict().items():
        full = entry.full_tensor()
        if rank == 0:
            kept[name] = full.cpu()
    assert list(kept) == (list(plain.state_dict()) if rank == 0 else [])
    assert all(torch.equal(value, plain.state_dict()[name].cpu()) for name, value in kept.items())


@on_ranks(2)
def test_saving_a_shard_writes_only_that_shard(rank):
    model = shard(build(nn.Linear, 512, 512))
    model(random(1, 512))
    torch.save(model.state_dict()["weight"].to_local(), saved := io.BytesIO())
    assert 512 * 256 * 4 < saved.tell() < 512 * 256 * 4 + 4096


@on_ranks(2)
def test_assigning_new_parameters_mid_run_leaves_the_old_ones_alone(rank):
    model, plain = sharded_pair()
    net_loss(model, 0, rank)
    old, other = model.state_dict(), build(Net, seed=1).to(DEVICE)
    new = {
        name: distribute_tensor(value, old[name].device_mesh, old[name].placements)
        for name, value in other.state_dict().items()
    }
    model.load_state_dict(new, assign=True)
    train_both(model, other)
    model.load_state_dict(old)
    train_both(model, plain)


@pytest.mark.parametrize("assign", [False, True])
@on_ranks(2)
def test_loading_by_swapping_tensors_mid_run(rank, assign):
    model, plain = sharded_pair()
    train_both(model, plain, steps=1)
    plain.load_state_dict({name: value / 2 for name, value in plain.state_dict().items()})
    halved = {name: value / 2 for name, value in model.state_dict().items()}
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(halved, assign=assign)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    train_both(model, plain)


@on_ranks(2)
def test_converting_the_type_mid_run(rank):
    model, plain = sharded_pair()
    train_both(model, plain, steps=1)
    model.load_state_dict(
        {
            n: distribute_tensor(plain.state_dict()[n], v.device_mesh, v.placements)
            for n, v in model.state_dict().items()
        }
    )
    train_both(model.double(), plain.double(), lambda net, step, r: net(random(3, 8, seed=r).double()).square().mean())


@on_ranks(2)
def test_a_deep_copy_is_a_separate_sharded_model(rank):
    model, plain = sharded_pair()
    net_loss(model, 0, rank)
    copied, plain_copy = copy.deepcopy(model), copy.deepcopy(plain)
    train_both(model, plain)
    assert_same_weights(copied, plain_copy)
    train_both(copied, plain_copy, steps=1)
    assert_same_weights(model, plain)


@on_ranks(2)
def test_pytorchs_checkpoints_resume_a_run(rank, tmp_path):
    def adamw(net):
        return optimizers.setdefault(net, shardwise.optim.AdamW(net.parameters(), eps=1e-3))

    optimizers, (model, plain) = {}, sharded_pair()
    train_both(model, plain, make_optimizer=adamw)
    checkpoint.save(
        dict(zip(("model", "optim"), get_state_dict(model, adamw(model)), strict=True)), checkpoint_id=tmp_path
    )
    resumed, _ = sharded_pair()
    state = dict(zip(("model", "optim"), get_state_dict(resumed, adamw(resumed)), strict=True))
    checkpoint.load(state, checkpoint_id=tmp_path)
    set_state_dict(resumed, adamw(resumed), model_state_dict=state["model"], optim_state_dict=state["optim"])
    train_both(resumed, plain, make_optimizer=adamw)
