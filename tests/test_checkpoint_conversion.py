"""Checkpoints in PyTorch's format."""

import pytest
import torch
from models import Net, build, pair, shard
from parity import adam, train_both
from ranks import ONE_MODE, on_ranks
from torch.distributed import checkpoint as theirs

from shardwise.checkpoint import CheckpointError, convert_from_pytorch, get_state_dict, load
from shardwise.cli import main


@on_ranks(2, modes=ONE_MODE)
def test_a_run_goes_on_from_a_converted_checkpoint(rank, tmp_path):
    model, plain = pair(Net)
    optimizers = {shard(model): adam(model), plain: adam(plain)}
    train_both(model, plain, steps=2, make_optimizer=optimizers.get)
    weights, moments = get_state_dict(model, optimizers[model])
    schedule = torch.optim.lr_scheduler.MultiStepLR(adam(plain), [4, 7]).state_dict()
    theirs.save({"model": weights, "optim": moments, "lr": schedule, "step": 2}, checkpoint_id=tmp_path / "theirs")

    fresh = shard(build(Net, seed=1))
    state = {"model": fresh, "optim": optimizers.setdefault(fresh, adam(fresh)), "lr": None, "step": None}
    with pytest.raises(CheckpointError, match="use convert_from_pytorch"):
        load(state, checkpoint_id=tmp_path / "theirs")
    convert_from_pytorch(tmp_path / "theirs", checkpoint_id=tmp_path / "ours", unpickle=True)
    load(state, checkpoint_id=tmp_path / "ours")
    assert state["step"] == 2 and state["lr"] == schedule
    train_both(fresh, plain, steps=2, make_optimizer=optimizers.get)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_command_unpickles_only_when_told(tmp_path, capsys):
    theirs.save({"x": torch.arange(3)}, checkpoint_id=tmp_path / "theirs", no_dist=True)
    command = ["checkpoint", "convert", str(tmp_path / "theirs"), str(tmp_path / "ours")]
    assert main(command) == 1 and "--unpickle" in capsys.readouterr().err and not (tmp_path / "ours").exists()
    assert main([*command, "--unpickle"]) == 0
    load(state := {"x": None}, checkpoint_id=tmp_path / "ours")
    assert state["x"].tolist() == [0, 1, 2]

    next((tmp_path / "theirs").glob("*.distcp")).write_bytes(b"")
    assert main([*command[:3], str(tmp_path / "again"), "--unpickle"]) == 1
    assert "cannot be read" in capsys.readouterr().err
