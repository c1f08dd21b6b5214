"""A mesh may list its ranks in any order, though PyTorch sorts them in its groups."""

import torch
from models import MLP, build, pair, shard
from parity import matched, whole
from ranks import DEVICE, ONE_MODE, on_ranks
from torch.distributed.device_mesh import DeviceMesh

from shardwise import checkpoint


@on_ranks(2, modes=ONE_MODE)
def test_checkpoints_move_between_orders(rank, tmp_path):
    (model, plain), backwards = pair(MLP, 3), DeviceMesh(DEVICE, [1, 0])
    shard(model, mesh=backwards)
    for mesh in (None, backwards):
        checkpoint.save({"model": model}, checkpoint_id=tmp_path)
        model = shard(build(MLP, 3, seed=1), mesh=mesh)
        checkpoint.load({"model": model}, checkpoint_id=tmp_path)
        assert all(torch.equal(whole(got), want) for got, want in matched(model, plain))
