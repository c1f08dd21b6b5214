"""Models built on the meta device (behaviours META)."""

import re

import pytest
import torch
import torch.distributed as dist
from models import LM, MLP, MLPb, Net, build, lm_loss, random, shard, split, split_blocks
from parity import assert_same_weights, train_both
from ranks import DEVICE, ONE_MODE, mesh_of, on_ranks
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close

from shardwise import ColwiseParallel, RowwiseParallel, parallelize_module


def sharded_on_meta(width, mesh=None):
    with torch.device("meta"):
        model = nn.Sequential(MLPb(width), MLP(width))
        return shard(*model, model, mesh=mesh)


def reset(model):
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()


@pytest.mark.parametrize("width", [8, 3])
@pytest.mark.parametrize("explicit_mesh", [False, True])
@pytest.mark.modes_in_turn
@on_ranks(4, threads=True)
def test_meta_1_and_3_shard_then_give_memory(rank, width, explicit_mesh):
    model = sharded_on_meta(width, mesh_of(dp=4) if explicit_mesh else None)
    check_given_memory(model, random(4, width, seed=rank))


@pytest.mark.parametrize("width", [8, 3])
@on_ranks(4, threads=True)
def test_meta_2_and_3_split_and_shard_then_give_memory(rank, width):
    grid = mesh_of(dp=2, tp=2)
    with torch.device("meta"):
        model = split(MLPb(width), grid["tp"])
        assert all(parameter.is_meta for parameter in model.parameters())
        shard(model.in_proj, model.out_proj, model, mesh=grid["dp"])
    check_given_memory(model, random(4, width, seed=rank // 2))


def check_given_memory(model, batch):
    assert all(parameter.is_meta for parameter in model.parameters())
    model.to_empty(device=DEVICE)
    assert all(parameter.device.type == DEVICE for parameter in model.parameters())
    optimizer = torch.optim.Adam(model.parameters())
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().fill_(1337)
    reset(model)
    for local in (*(parameter.to_local() for parameter in model.parameters()), *model.buffers()):
        assert not local.numel() or not (local == 1337).all()
    model(batch).sum().backward()
    optimizer.step()
    assert all(optimizer.state[parameter]["step"] == 1 for parameter in model.parameters())


@on_ranks(4, threads=True)
def test_meta_4_forward_on_meta_is_refused(rank):
    model, names = sharded_on_meta(8), ["0.in_proj.weight", "0.in_proj.bias", "0.out_proj.weight", "0.out_proj.bias"]
    with pytest.raises(RuntimeError, match=f"still on meta device.*{re.escape(str(names))}"):
        model(random(4, 8))
    reset(model.to_empty(device=DEVICE))
    assert model(random(4, 8)).isfinite().all()


@on_ranks(4, threads=True)
def test_meta_5_load_from_rank_0_with_assign(rank):
    with torch.device("meta"):
        model = LM()
    source, usual = build(LM, seed=rank).to(DEVICE).state_dict(), build(LM)
    for lm in (model, usual):
        shard(*lm.blocks, lm)
    assert list(model.state_dict()) == list(source)
    loaded = {}
    for name, entry in model.state_dict().items():
        dist.broadcast(source[name], 0)
        loaded[name] = distribute_tensor(source[name], entry.device_mesh, entry.placements)
    model.load_state_dict(loaded, assign=True)

    losses = [lm_loss(lm, 0, rank) for lm in (model, usual)]
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    for got, want in zip(model.parameters(), usual.parameters(), strict=True):
        assert isinstance(got, DTensor) and got.device.type == DEVICE
        assert_close(got.to_local(), want.to_local())
        assert_close(got.grad.to_local(), want.grad.to_local())


class Initialized(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 6, padding_idx=5)

    def reset_parameters(self):
        nn.init.trunc_normal_(self.stem.weight, std=1.0, a=-1.0, b=1.0)
        nn.init.xavier_normal_(self.head.weight)
        self.head.bias.data.uniform_(-1, 1)
        self.table.reset_parameters()
        self.table.weight.data[0] = 3.0
        self.table.weight.data[2].mul_(2)


@pytest.mark.parametrize("sizes", [{"dp": 4}, {"replicate": 2, "shard": 2}])
@on_ranks(4, modes=ONE_MODE)
def test_initializing_gives_one_devices_values(rank, sizes):
    with torch.device("meta"):
        model = Initialized()
    shard(*model.blocks, model, mesh=mesh_of(**sizes)).to_empty(device=DEVICE)
    plain = Initialized().to(DEVICE)
    for net in (model, plain):
        torch.manual_seed(7)
        net.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    assert_same_weights(model, plain)
    for row in (0, 3, -2):
        assert torch.equal(model.table.weight.detach()[row].to_local(), plain.table.weight[row])
        assert model.head.bias.detach()[row].item() == plain.head.bias[row].item()
    train_both(model, plain)


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@pytest.mark.parametrize("shards", [False, True])
@on_ranks(4, modes=ONE_MODE)
def test_initializing_a_split_model_gives_one_devices_values(rank, style, shards):
    grid = mesh_of(dp=2, tp=2)
    with torch.device("meta"):
        model = split_blocks(Initialized(), grid["tp"])
    parallelize_module(model, grid["tp"], {"table": style()})
    (shard(*model.blocks, model, mesh=grid["dp"]) if shards else model).to_empty(device=DEVICE)
    plain = Initialized().to(DEVICE)
    for net in (model, plain):
        torch.manual_seed(7)
        net.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    assert_same_weights(model, plain)


@on_ranks(2, modes=ONE_MODE)
def test_other_dtensors_keep_pytorchs_rules(rank):
    model = shard(build(MLP, 8))
    other = dtensor.zeros(6, 7, device_mesh=model.in_proj.weight.device_mesh, placements=[Shard(0)])
    assert other.normal_().to_local().std() > 0
    assert other[1].placements[0].is_replicate()


@on_ranks(2, modes=ONE_MODE)
def test_to_empty_keeps_real_buffers(rank):
    with torch.device("meta"):
        model = MLP(8)
    model.in_proj.register_buffer("table", torch.arange(1000.0), persistent=False)
    shard(model).to_empty(device=DEVICE)
    assert torch.equal(model.in_proj.table.cpu(), torch.arange(1000.0))
