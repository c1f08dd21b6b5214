"""What `fully_shard` makes of a model (behaviours INIT)."""

import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from models import LM, MLP, MLPb, Net, build, lm_loss, pair, random, shard, sharded_pair, split, stack
from parity import train_both, whole
from ranks import DEVICE, ONE_MODE, mesh_of, needs_gpu, on_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import shardwise
from shardwise import fully_shard


def split_by_pytorch(mlp, mesh):
    plan = {"in_proj": ColwiseParallel(), "out_proj": RowwiseParallel()}
    return parallelize_module(mlp, mesh, plan, src_data_rank=None)


@on_ranks(1, threads=True)
def test_init_1_everything_moves_to_the_device(rank):
    model = fully_shard(build(MLPb, 8))
    device = torch.empty(0, device=DEVICE).device
    assert [tensor.device for tensor in (*model.parameters(), *model.buffers())] == [device] * 5


@on_ranks(4, threads=True)
def test_init_2_splitting_moves_only_what_it_splits(rank):
    grid, device = mesh_of(dp=2, tp=2), torch.empty(0, device=DEVICE).device
    model = split(build(MLPb, 8), grid["tp"])
    assert all(isinstance(p, DTensor) and p.to_local().device == device for p in model.parameters())
    assert model.buffer.is_cpu
    fully_shard(model, mesh=grid["dp"])
    assert all(p.device == p.to_local().device == device for p in model.parameters())
    assert model.buffer.device == device


@needs_gpu
@on_ranks(4, modes=ONE_MODE, threads=True)
def test_init_3_meshes_of_different_types_are_refused(rank):
    os.environ.pop("SHARDWISE_TRANSPORT", None)  # it names the GPUs' transport
    model = split(build(MLPb, 8), mesh_of("cpu", dp=2, tp=2)["tp"])
    assert all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))
    with pytest.raises(ValueError, match=r"mesh of the same type.*cpu for DTensor and cuda for FSDP"):
        fully_shard(model, mesh=mesh_of(dp=2, tp=2)["dp"])


@on_ranks(2, threads=True)
def test_init_4_a_3d_mesh_is_refused(rank):
    mesh = mesh_of(a=2, b=1, c=1)
    with pytest.raises(ValueError, match="1D or 2D DeviceMesh") as caught:
        fully_shard(build(MLP, 8), mesh=mesh)
    assert str(mesh) in str(caught.value)


@pytest.mark.parametrize("shares_a_layer", [False, True])
@pytest.mark.modes_in_turn
@on_ranks(2, 4, threads=True)
def test_init_5_parameters_become_row_chunks(rank, shares_a_layer):
    model, size = build(stack, 3, 3, 3), dist.get_world_size()
    if shares_a_layer:
        model[1].in_proj = model[0].in_proj
    originals = [parameter.detach().to(DEVICE, copy=True) for parameter in model.parameters()]
    fully_shard(model)
    for parameter, original in zip(model.parameters(), originals, strict=True):
        assert type(parameter) is DTensor and isinstance(parameter, nn.Parameter)
        assert parameter.device_mesh == init_device_mesh(DEVICE, (size,))
        assert parameter.placements == (Shard(0),)
        assert (parameter.size(), parameter.stride()) == (original.size(), original.stride())
        chunks = torch.chunk(original, size)
        assert torch.equal(parameter.to_local(), chunks[rank] if rank < len(chunks) else original[:0])


@pytest.mark.parametrize("split", [split, split_by_pytorch])
@on_ranks(4, threads=True)
def test_init_6_split_parameters_are_sharded_again(rank, split):
    grid, (model, plain) = mesh_of(dp=2, tp=2), pair(MLP, 9, 3)
    fully_shard(split(model, grid["tp"]), mesh=grid["dp"])
    strided = (_StridedShard(0, split_factor=2), Shard(0))
    wanted = [strided, strided, (Shard(0), Shard(1)), (Shard(0), Replicate())]
    for parameter, original, placements in zip(model.parameters(), plain.parameters(), wanted, strict=True):
        assert parameter.device_mesh == grid and parameter.placements == placements
        assert (parameter.size(), parameter.stride()) == (original.size(), original.stride())
        assert torch.equal(parameter.full_tensor(), original)


@pytest.mark.parametrize("hybrid", [False, True])
@on_ranks(4, threads=True)
def test_init_7_a_mesh_from_groups_is_as_good(rank, hybrid):
    grid = mesh_of(dp=2, tp=2)
    if hybrid:
        meshes = grid, DeviceMesh.from_group(grid.get_all_groups(), DEVICE, grid.mesh, mesh_dim_names=("a", "b"))
    else:
        meshes = grid["dp"], DeviceMesh.from_group(grid.get_group("dp"), DEVICE)
    models, losses = [build(MLP, 8) for _ in meshes], []
    for model, mesh in zip(models, meshes, strict=True):
        losses.append(shard(model.in_proj, model.out_proj, model, mesh=mesh)(random(4, 8, seed=rank // 2)).sum())
        losses[-1].backward()
    assert_close(*losses)
    for first, second in zip(*(model.parameters() for model in models), strict=True):
        for a, b in ((first, second), (first.grad, second.grad)):
            assert_close(a.to_local(), b.to_local())
            assert torch.equal(a.device_mesh.mesh, b.device_mesh.mesh)


@pytest.mark.parametrize("after_a_forward", [False, True])
@on_ranks(4, threads=True)
def test_init_8_replicas_can_differ_and_be_broadcast(rank, after_a_forward):
    mesh, model = mesh_of(replicate=2, shard=2), build(LM)
    model.register_buffer("extra", torch.arange(3.0))
    shard(*model.blocks, model, mesh=mesh)
    if after_a_forward:
        lm_loss(model, 0, rank).backward()
    replicas, tensors = mesh.get_group("replicate"), [*model.parameters(), *model.buffers()]
    if replicas.rank() == 1:
        for tensor in tensors:
            tensor.detach().fill_(1337)

    def agree(local):
        both = [torch.empty_like(local) for _ in range(2)]
        dist.all_gather(both, local, group=replicas)
        return torch.equal(*both)

    for local in [tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]:
        assert not agree(local)
        dist.broadcast(local, group=replicas, group_src=0)
        assert agree(local)
    loss = lm_loss(model, 0, rank)
    loss.backward()
    assert_close(loss, lm_loss(build(LM).to(DEVICE), 0, rank))


@on_ranks(4)
def test_a_model_split_by_pytorch_trains(rank):
    grid, (model, plain) = mesh_of(dp=2, tp=2), pair(stack, 2)
    shard(*(split_by_pytorch(block, grid["tp"]) for block in model), model, mesh=grid["dp"])
    train_both(model, plain, replica=(rank // 2, 2))


@pytest.mark.parametrize("dims", [{"shard": ("a", "b")}, {"shard": "b", "replicate": "a"}, {"replicate": ("a", "b")}])
@on_ranks(4)
def test_dp_mesh_dims(rank, dims):
    mesh, (model, plain) = mesh_of(a=2, b=2), pair(Net)
    shard(*distribute_module(model, mesh).blocks, model, mesh=mesh, dp_mesh_dims=shardwise.DataParallelMeshDims(**dims))

    def loss(net, step, index):
        x = random(3, 8, seed=10 * step + index)
        return (net(DTensor.from_local(x, mesh)).to_local() if net is model else net(x)).square().mean()

    train_both(model, plain, loss)


@on_ranks(4)
def test_a_parameter_can_have_its_own_mesh(rank):
    from torch.distributed.fsdp._fully_shard._fsdp_common import HSDPMeshInfo

    info = HSDPMeshInfo(mesh_of(a=2, b=2), shard_mesh_dim=1, replicate_mesh_dim=0)
    result = SimpleNamespace(placement=Shard(0), mesh_info=info)  # ShardPlacementResult, which torch 2.11 lacks
    model, plain = sharded_pair(shard_placement_fn=lambda parameter: result if parameter.ndim == 1 else None)
    assert (model.stem.weight.placements, model.stem.bias.placements) == ((Shard(0),), (Replicate(), Shard(0)))
    train_both(model, plain)


@on_ranks(2, modes=ONE_MODE)
def test_other_libraries_recognize_a_sharded_module(rank):
    model = fully_shard(build(stack, 3))
    assert isinstance(model, shardwise.FSDPModule) and isinstance(model, fsdp.FSDPModule)
    assert isinstance(model, nn.Sequential) and type(model[:2]) is nn.Sequential
    theirs = {name for name, member in vars(fsdp.FSDPModule).items() if callable(member)}
    assert theirs <= set(vars(shardwise.FSDPModule))


@on_ranks(2, modes=ONE_MODE)
def test_bad_arguments_are_refused_and_change_nothing(rank):
    model, plain = pair(Net)
    for error, text, module, options in [
        (ValueError, "do not implement forward", model.blocks, {}),
        (TypeError, "a module or a list", "model", {}),
        (ValueError, "empty list", [], {}),
        (ValueError, "divisor of the 2 ranks", model, {"reshard_after_forward": 3}),
        (ValueError, "'stem.bias'.*no dimension 1", model, {"shard_placement_fn": lambda _: Shard(1)}),
        (ValueError, "must return a Shard", model, {"shard_placement_fn": lambda _: Replicate()}),
        (ValueError, "does not divide", nn.Linear(3, 4, bias=False), {"shard_placement_fn": lambda _: Shard(1)}),
        (ValueError, "no shape yet", nn.LazyLinear(4), {}),
        (TypeError, "offload_policy", model, {"offload_policy": True}),
        (ValueError, "dp_mesh_dims names", model, {"dp_mesh_dims": shardwise.DataParallelMeshDims("x")}),
    ]:
        with pytest.raises(error, match=text):
            fully_shard(module, **options)
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
    fully_shard(model)
    with pytest.raises(ValueError, match="already sharded or replicated"):
        fully_shard(model)
    with pytest.raises(ValueError, match="inner modules first"):
        fully_shard(model.blocks[0])
    assert torch.equal(whole(model.head.weight), plain.head.weight)


@on_ranks(2)
def test_changes_after_sharding_are_refused(rank):
    model, plain = sharded_pair()
    model.blocks[0].adapter = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match=r"'blocks\.0\.adapter\.\w+' was added after sharding"):
        model(random(3, 8))
    del model.blocks[0].adapter
    kept, model.head.weight = model.head.weight, nn.Parameter(random(5, 8))
    with pytest.raises(RuntimeError, match=r"'head\.weight' was replaced after sharding by a plain tensor"):
        model(random(3, 8))
    model.head.weight = kept
    train_both(model, plain)
    model.head = nn.Linear(8, 5)
    with pytest.raises(RuntimeError, match=r"'head\.\w+' was added after sharding"):
        model(random(3, 8))
    model.head, plain.head = pair(nn.Linear, 8, 5)
    fully_shard(model.head)
    train_both(model, plain)
