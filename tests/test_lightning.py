"""`shardwise.integrations.lightning`."""

import argparse
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from libraries import alone, optimizer_of, pairs, rank_count, regressor, sharded, weights_of
from models import build, tokens
from ranks import DEVICE, USUAL_MODES, cpu_only, needs_gpu
from test_auto_shard import tiny_transformer
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import shardwise
from shardwise.checkpoint import CheckpointError

ShardwiseStrategy = pytest.importorskip("shardwise.integrations.lightning").ShardwiseStrategy
from shardwise.integrations.lightning.library import fabric, pl  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def placement(sharding=None):
    if rank_count() == 1:
        return {"accelerator": DEVICE, "devices": 1}
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    layout = {"devices": devices, "num_nodes": rank_count() // devices}
    return {"accelerator": DEVICE, "strategy": ShardwiseStrategy(sharding), **layout}


def loader():
    return torch.utils.data.DataLoader(pairs(), 4 // rank_count())


def in_order():
    """Lightning would shuffle the training data of several ranks, but not of one."""
    sampler = torch.utils.data.DistributedSampler(pairs(), shuffle=False) if rank_count() > 1 else None
    return torch.utils.data.DataLoader(pairs(), 4 // rank_count(), sampler=sampler)


class Task(pl.LightningModule):
    def __init__(self, kind="adamw", note=None):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.scale = regressor(), torch.nn.Parameter(torch.ones(8))

    def loss(self, batch):
        assert batch[0].device == self.device
        return F.mse_loss(self.net(batch[0]) * self.scale, batch[1])

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = optimizer_of(self.hparams.kind, self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def trainer_of(folder, sharding=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(default_root_dir=folder, **placement(sharding), **{**quiet, "max_epochs": 2, **options})


def fit(folder, kind="adamw", resume=None, **options):
    keeper = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = trainer_of(folder, accumulate_grad_batches=2, gradient_clip_val=0.3, callbacks=keeper, **options)
    backend = torch.distributed.get_backend
    with mock.patch("torch.distributed.get_backend", lambda *group: backend(*group) if group else "other"):
        before = trainer.validate(task := Task(kind), loader(), verbose=False)  # in inference mode, as on a GPU
    trainer.fit(task, in_order(), loader(), ckpt_path=resume)
    if rank_count() > 1:
        assert all(isinstance(parameter, DTensor) for parameter in task.parameters())
        assert isinstance(trainer.optimizers[0], shardwise.optim.AdamW) == (kind == "adamw")
    weights = weights_of(task)
    first = trainer.validate(task, loader(), ckpt_path=resume or folder / "epoch=0.ckpt", verbose=False)
    return {"weights": weights, "losses": torch.tensor([before[0]["loss"], first[0]["loss"]])}


@pytest.mark.parametrize(("kind", "mode"), [*zip(["adamw", "sgd"], USUAL_MODES, strict=True)])
def test_a_trainer_matches_one_process_and_resumes(kind, mode, tmp_path):
    wanted, got = alone(fit, one := tmp_path / "one", kind), sharded(fit, two := tmp_path / "two", kind, mode=mode)[1]
    assert_close(got, wanted)
    assert_close(sharded(fit, tmp_path / "a", kind, two / "epoch=0.ckpt", mode=mode)[0], got, rtol=0, atol=0)
    assert_close(sharded(fit, tmp_path / "b", kind, one / "epoch=0.ckpt", mode=mode)[0], wanted)


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("16-mixed", marks=needs_gpu), "64-true"])
def test_precision(precision, tmp_path):
    def job(folder):
        if precision != "16-mixed":
            return fit(folder, "sgd", precision=precision)
        scaler = torch.amp.GradScaler(init_scale=64)  # or smaller batches may overflow where the whole one does not
        return fit(folder, "sgd", plugins=pl.plugins.MixedPrecision(precision, DEVICE, scaler))

    got, wanted = sharded(job, tmp_path / "two")[0], alone(job, tmp_path / "one")
    assert_close(got, wanted, **{"rtol": 0, "atol": torch.finfo(torch.bfloat16).eps} if "mixed" in precision else {})


class Adversaries(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.nets = torch.nn.ModuleList([regressor(), regressor()])

    def training_step(self, batch, index):
        for optimizer, sign in zip(self.optimizers(), (1, -0.1), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(sign * F.mse_loss(self.nets[1](self.nets[0](batch[0])), batch[1]))
                self.clip_gradients(optimizer, 0.01, "value")
                optimizer.step()

    def configure_optimizers(self):
        return [optimizer_of("sgd", net.parameters()) for net in self.nets]


def test_manual_optimization(tmp_path):
    def job():
        trainer_of(tmp_path, enable_checkpointing=False).fit(task := Adversaries(), in_order())
        return weights_of(task)

    assert_close(sharded(job)[0], alone(job))


class Writer(pl.LightningModule):
    """A Hugging Face model that is sharded beforehand, or not."""

    def __init__(self, is_sharded):
        super().__init__()
        self.model = build(tiny_transformer, "llama", {"tie_word_embeddings": True})
        is_sharded and shardwise.auto_shard(self.model)

    def training_step(self, ids):
        return self.model(ids, labels=ids).loss

    def predict_step(self, ids):
        return self.model.generate(ids, max_new_tokens=3, do_sample=False).cpu()

    def configure_optimizers(self):
        return optimizer_of("sgd", self.parameters())


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_language_model_trains_and_generates(is_sharded, tmp_path):
    def job():
        ids = tokens(0).cpu().chunk(rank_count())[int(os.environ.get("RANK", 0))]
        trainer = trainer_of(tmp_path / str(rank_count()), use_distributed_sampler=False)
        task, batches = Writer(is_sharded and rank_count() > 1), torch.utils.data.DataLoader(ids, len(ids))
        trainer.fit(task, batches)
        return weights_of(task), trainer.predict(task, batches, ckpt_path="best")[0]

    (weights, first), (_, second) = sharded(job)
    assert_close((weights, torch.cat([first, second])), alone(job))


def test_checkpoints_are_replaced_checked_and_not_unpickled_unasked(tmp_path):
    def job():
        keeper = pl.callbacks.ModelCheckpoint(tmp_path, monitor="loss", save_last=True)
        trainer = trainer_of(tmp_path, callbacks=keeper)
        trainer.fit(task := Task(note=[argparse.Namespace()]), in_order(), loader())
        assert len(os.listdir(tmp_path)) == 2
        with pytest.raises(Exception, match="Weights only load failed"):
            trainer.validate(task, loader(), ckpt_path="best")
        (other := Task()).extra = torch.nn.Linear(2, 2)
        with pytest.raises(RuntimeError, match=r"lacks 'extra\.weight'"):
            trainer.validate(other, loader(), ckpt_path=keeper.best_model_path, weights_only=False)
        other.strict_loading = False
        trainer.validate(other, loader(), ckpt_path=keeper.last_model_path, weights_only=False, verbose=False)
        assert_close(weights_of(other.net), weights_of(task.net), rtol=0, atol=0)

    sharded(job)


def loop(kind="adamw", save=None, resume=None, together=True):
    runner = fabric.Fabric(**placement())
    runner.launch()
    model = regressor()
    if together:
        model, optimizer = runner.setup(model, optimizer_of(kind, model.parameters()))
    else:
        model = runner.setup_module(model)
        optimizer = runner.setup_optimizers(optimizer_of(kind, model.parameters()))
    batches, norms = runner.setup_dataloaders(loader()), []
    state = {"model": model, "optimizer": optimizer, "epoch": 0, "history": {}}
    if resume:
        assert runner.load(resume, state) == {"note": "unasked"} and state["history"] == {0: "done"}
    for epoch in range(state["epoch"], 2):
        for index, (x, y) in enumerate(batches):
            with runner.no_backward_sync(model, enabled=index % 2 == 0):
                runner.backward(F.mse_loss(model(x), y))
            if index % 2:
                norms.append(runner.clip_gradients(model, optimizer, max_norm=0.3).item())
                optimizer.step()
                optimizer.zero_grad()
            elif rank_count() > 1:
                assert all(parameter.grad is None for parameter in model.parameters())
        if save and epoch == 0:
            runner.save(save, {**state, "epoch": 1, "history": {0: "done"}, "note": "unasked"})
    with torch.no_grad():
        loss = runner.all_reduce(sum(F.mse_loss(model(x), y) for x, y in batches)).cpu()
    return {"weights": weights_of(model.module), "norms": torch.tensor(norms[-2:]), "loss": loss}


@pytest.mark.parametrize(("kind", "together"), [("adamw", True), ("sgd", False)])
def test_fabric_matches_one_process_and_resumes(kind, together, tmp_path):
    wanted = alone(loop, kind, one := tmp_path / "one", together=together)
    got = sharded(loop, kind, two := tmp_path / "two", together=together)[1]
    assert wanted["norms"].min() > 0.3
    assert_close(got, wanted)
    assert_close(sharded(loop, kind, resume=two, together=together)[0], got, rtol=0, atol=0)
    assert_close(sharded(loop, kind, resume=one, together=together)[0], wanted)


def test_fabric_builds_on_the_meta_device_and_filters(tmp_path):
    def job():
        (runner := fabric.Fabric(**placement())).launch()
        with runner.init_module(empty_init=True):
            model = regressor()
        assert model[0].weight.is_meta
        plain = regressor().to(DEVICE)
        torch.manual_seed(0)
        model = runner.setup(model)
        torch.manual_seed(0)
        plain.apply(lambda module: isinstance(module, torch.nn.Linear) and module.reset_parameters())
        assert_close(before := weights_of(model.module), weights_of(plain))
        runner.save(tmp_path, {"model": model}, filter={"model": lambda name, _: name.endswith("bias")})
        for parameter in model.parameters():
            torch.nn.init.zeros_(parameter)
        with pytest.raises(CheckpointError, match=r"lacks names under 'model': '0\.weight'"):
            runner.load(tmp_path, {"model": model})
        runner.load(tmp_path, {"model": model}, strict=False)
        assert_close(weights_of(model.module), {name: t * name.endswith("bias") for name, t in before.items()})

    sharded(job)


def test_what_cannot_be_honoured_raises(tmp_path):
    def job():
        with pytest.raises(ValueError, match="devices and num_nodes make 1"):
            pl.Trainer(accelerator=DEVICE, devices=1, strategy=ShardwiseStrategy())
        with pytest.raises(ValueError, match="leave out the AsyncCheckpointIO"):
            trainer_of(tmp_path, plugins=pl.plugins.AsyncCheckpointIO())
        (task := Task()).automatic_optimization = False
        with pytest.raises(ValueError, match="'scale' of Task is not"):
            trainer_of(tmp_path).fit(task, in_order())
        with pytest.raises(ValueError, match="cannot reach"):
            fabric.Fabric(**placement()).save("memory://checkpoint", {})

    sharded(job)


@cpu_only
@pytest.mark.usefixtures("quick_starts")
def test_lightning_starts_the_ranks_under_its_older_name(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import lightning_fabric, torch\n"
        "from shardwise.integrations.lightning import ShardwiseStrategy\n"
        "fabric = lightning_fabric.Fabric(accelerator='cpu', devices=2, strategy=ShardwiseStrategy())\n"
        "fabric.launch()\n"
        "model = fabric.setup(torch.nn.Linear(2, 6))\n"
        "fabric.backward(model(torch.full((1, 2), 1.0 + fabric.global_rank)).sum())\n"
        "fabric.print(model.weight.grad.to_local()[:, 0].tolist())\n"
        "fabric.barrier()\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout.strip()) == (0, "[1.5, 1.5, 1.5]"), result.stderr
