"""`shardwise.integrations.accelerate`."""

import os
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from libraries import alone, optimizer_of, pairs, rank_count, regressor, sharded, weights_of
from ranks import DEVICE, USUAL_MODES, mesh_of, needs_gpu
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import shardwise

accelerate = pytest.importorskip("accelerate")
from shardwise.integrations.accelerate import Accelerator  # noqa: E402


class Tally:
    epochs = 0

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


def train(kind="adamw", save=None, resume=None, prepares="together", by_value=False, **options):
    make = Accelerator if rank_count() > 1 else accelerate.Accelerator
    accelerator = make(gradient_accumulation_steps=2, step_scheduler_with_optimizer=False, **options)
    torch.backends.cuda.matmul.allow_tf32 = False  # with a compiler, Accelerate turns it on for the whole process
    model, tally = regressor(), Tally()
    if accelerator.process_index:
        torch.nn.init.zeros_(model[0].weight)  # as under DDP, only rank 0's values count
    optimizer = optimizer_of(kind, parameters := list(model.parameters()))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loader = torch.utils.data.DataLoader(pairs(), 4 // rank_count())
    if prepares == "together":
        optimizer, model, loader, scheduler = accelerator.prepare(optimizer, model, loader, scheduler)
    else:
        model, optimizer, loader, scheduler = map(accelerator.prepare, (model, optimizer, loader, scheduler))
    if rank_count() > 1:
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        assert isinstance(optimizer.optimizer, shardwise.optim.AdamW) == (kind == "adamw")
    accelerator.register_for_checkpointing(tally)
    if resume:
        accelerator.load_state(resume)
    norms = []
    while tally.epochs < 2:
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.mse_loss(model(x), y))
                if rank_count() > 1:
                    assert (parameters[0].grad is not None) == accelerator.sync_gradients
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(parameters, 0.3).item())
                    by_value and accelerator.clip_grad_value_(model.parameters(), 0.002)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
        tally.epochs += 1
        if save and tally.epochs == 1:
            accelerator.save_state(save)
    with torch.no_grad():
        outputs = torch.cat([accelerator.gather_for_metrics(model(x)) for x, _ in loader]).cpu()
    if save:
        accelerator.save_model(model, save / "export")
    weights = weights_of(accelerator.unwrap_model(model, keep_torch_compile=False))
    return {"weights": weights, "outputs": outputs, "norms": torch.tensor(norms[-2:])}


@pytest.mark.parametrize("mode", USUAL_MODES)
@pytest.mark.parametrize(
    "options", [{"kind": "sgd", "by_value": True}, {"kind": "adamw", "prepares": "one by one"}], ids=str
)
def test_training_matches_one_process_and_resumes(options, mode, tmp_path):
    wanted, (got, other) = alone(train, **options), sharded(train, save=tmp_path, mode=mode, **options)
    assert wanted["norms"].min() > 0.3
    assert_close(got, wanted)
    assert_close(other, got, rtol=0, atol=0)
    assert_close(safetensors.torch.load_file(tmp_path / "export/model.safetensors"), wanted["weights"])
    assert_close(sharded(train, resume=tmp_path, mode=mode, **options)[0], got, rtol=0, atol=0)


def test_options_for_sharding_and_compiling():
    options = {"sharding": {"offload_policy": shardwise.CPUOffloadPolicy()}, "dynamo_backend": "eager"}
    assert_close(sharded(train, **options)[0], alone(train))


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=needs_gpu)])
def test_mixed_precision(precision):
    # At the usual first scale, smaller batches may overflow where the whole one does not.
    options = {"mixed_precision": precision, "kwargs_handlers": [accelerate.GradScalerKwargs(init_scale=64)]}
    got, wanted = sharded(train, "sgd", **options)[0], alone(train, "sgd", **options)
    assert_close(got["outputs"], wanted["outputs"], rtol=0, atol=2 * torch.finfo(torch.bfloat16).eps)
    assert not torch.allclose(got["outputs"], alone(train, "sgd")["outputs"], rtol=0, atol=1e-5)


def test_automatic_names_and_hooks(tmp_path):
    def job():
        project = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
        accelerator, hook = Accelerator(project_config=project), mock.Mock()
        model = accelerator.prepare(shardwise.auto_shard(regressor()))
        accelerator.register_save_state_pre_hook(hook)
        accelerator.register_load_state_pre_hook(hook)
        for value in (1.0, 2.0):
            torch.nn.init.constant_(model[0].bias, value)
            accelerator.save_state()
        torch.nn.init.zeros_(model[0].bias)
        accelerator.load_state()
        assert hook.call_count == 3 and hook.call_args_list[0].args[0] == [model]
        return weights_of(model)["0.bias"].tolist()

    assert sharded(job) == [[2.0] * 8] * 2
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]


def test_what_cannot_be_honoured_raises():
    def job():
        handler = accelerate.DistributedDataParallelKwargs
        for options, message in [
            ({"fsdp_plugin": object()}, "takes the place of fsdp_plugin"),
            ({"sharding": {"tensor_parallel": 2}}, "no tensor parallelism"),
            ({"kwargs_handlers": [handler(static_graph=True)]}, "leave .'static_graph'. out"),
            ({"project_config": accelerate.utils.ProjectConfiguration(save_on_each_node=True)}, "hosts share"),
        ]:
            with pytest.raises(ValueError, match=message):
                Accelerator(**options)
        with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"), pytest.raises(ValueError, match="USE_FSDP is"):
            Accelerator()
        with pytest.raises(TypeError, match=r"no option .'mp_polcy'."):
            Accelerator(sharding={"mp_polcy": None})
        accelerator = Accelerator(
            sharding={"reshard_after_forward": False}, kwargs_handlers=[handler(find_unused_parameters=True)]
        )
        for model, message in [
            (shardwise.auto_shard(regressor()), "already sharded"),
            (torch.nn.Sequential(shardwise.auto_shard(regressor())), "already sharded"),
            (shardwise.auto_shard(regressor(), tensor_parallel=2), "no tensor parallelism"),
            (shardwise.auto_shard(regressor(), mesh=mesh_of(dp=1, tp=2)["dp"]), "over all ranks"),
            (torch.nn.parallel.DistributedDataParallel(regressor().to(DEVICE)), "distributed by PyTorch"),
        ]:
            with pytest.raises(ValueError, match=message):
                accelerator.prepare(model)
        with pytest.raises(NotImplementedError, match=r"shardwise\.join"):
            accelerator.join_uneven_inputs([])

    sharded(job)
