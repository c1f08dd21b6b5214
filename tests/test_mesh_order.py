"""A mesh may list its ranks in any order, though PyTorch sorts them in its groups."""

import torch
import torch.distributed as dist
from models import MLP, Net, build, pair, shard
from parity import matched, train_both, whole
from ranks import DEVICE, ONE_MODE, mesh_of, on_ranks
from torch.distributed.device_mesh import DeviceMesh

from shardwise import checkpoint
from shardwise.checkpoint import index


@on_ranks(2, modes=ONE_MODE)
def test_checkpoints_move_between_orders(rank, tmp_path):
    (model, plain), backwards = pair(MLP, 3), DeviceMesh(DEVICE, [1, 0])
    shard(model, mesh=backwards)
    for mesh in (None, backwards):
        checkpoint.save({"model": model}, checkpoint_id=tmp_path)
        model = shard(build(MLP, 3, seed=1), mesh=mesh)
        checkpoint.load({"model": model}, checkpoint_id=tmp_path)
        assert all(torch.equal(whole(got), want) for got, want in matched(model, plain))


@on_ranks(2, modes=ONE_MODE)
def test_an_index_that_lists_ranks_as_their_mesh_does_is_read(rank, tmp_path):
    model, plain = pair(MLP, 3)
    checkpoint.save({"model": shard(model, mesh=DeviceMesh(DEVICE, [1, 0]))}, checkpoint_id=tmp_path)
    if rank == 0:
        body = index.read_index(tmp_path)
        for mesh in body["meshes"]:
            mesh["ranks"].reverse()
        index.commit(tmp_path, body["token"], body)
    dist.barrier()
    checkpoint.load({"model": (model := shard(build(MLP, 3, seed=1)))}, checkpoint_id=tmp_path)
    assert all(torch.equal(whole(got), want) for got, want in matched(model, plain))


@on_ranks(4, modes=ONE_MODE)
def test_replicas_that_were_seeded_apart_train_one_model(rank):
    model = shard(build(Net, seed=rank // 2), mesh=mesh_of(replicate=2, shard=2))
    train_both(model, build(Net, seed=0).to(DEVICE))
