"""`shardwise.integrations.transformers`."""

import os

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from libraries import alone, rank_count, regressor, sharded, weights_of
from models import build
from ranks import DEVICE, cpu_only
from test_auto_shard import tiny_transformer
from torch.testing import assert_close

import shardwise
from shardwise.checkpoint import CheckpointError

pytest.importorskip("accelerate")
from shardwise.integrations.transformers import Seq2SeqTrainer, Trainer


def texts(count):
    """With different numbers of labels, so that a mean of the ranks' means would be wrong."""
    ids = torch.randint(8, (count, 12), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": x, "labels": x.masked_fill(torch.arange(12) < n % 7, -100)} for n, x in enumerate(ids)]


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    settings = {
        "per_device_train_batch_size": 4 // rank_count(),
        "per_device_eval_batch_size": 4 // rank_count(),
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": DEVICE == "cpu",
        "disable_tqdm": True,
    }
    return kind(str(folder), **{**settings, **changes})


def llama():
    return build(tiny_transformer, "llama", {"tie_word_embeddings": True, "use_cache": False})


def with_lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def train(folder, make=llama, resume=None, **changes):
    kind = Trainer if dist.is_initialized() else transformers.Trainer
    trainer = kind(make(), arguments(folder, **changes), train_dataset=texts(24), eval_dataset=texts(8))
    trainer.compute_metrics = lambda _: {"peaks_early": -abs(trainer.state.global_step - 2)}
    before = trainer.predict(texts(7)).predictions
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.save_model()
    logs = [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "grad_norm" in log]
    if kind is Trainer:
        assert shardwise.fully_shard.state(trainer.model)
        assert isinstance(trainer.optimizer.optimizer, shardwise.optim.AdamW) == ("optim" not in changes)
    results = {"logs": torch.tensor(logs), "before": before, "after": trainer.predict(texts(7)).predictions}
    results["loss"] = torch.tensor(trainer.evaluate()["eval_loss"])
    return {"weights": weights_of(trainer.model), "operations": trainer.state.total_flos, **results}


@pytest.mark.parametrize(
    "changes",
    [
        {"optim": "sgd", "learning_rate": 1.0, "label_smoothing_factor": 0.1, "gradient_checkpointing": True},
        {"optim": "adagrad", "optim_args": "eps=0.001", "max_grad_norm": 0.0},
        {"optim": "rmsprop", "optim_args": "eps=0.01"},
    ],
    ids=lambda changes: changes["optim"],
)
def test_training_matches_one_process(changes, tmp_path):
    assert_close(sharded(train, tmp_path / "two", **changes)[1], alone(train, tmp_path / "one", **changes))


@pytest.mark.parametrize("make", [llama, with_lora])
def test_saving_and_resuming(make, tmp_path):
    make is llama or pytest.importorskip("peft")
    wanted = alone(train, one := tmp_path / "one", make)
    got = sharded(train, two := tmp_path / "two", make, save_strategy="steps", save_steps=2)[0]
    assert wanted["logs"][:, 1].min() > 0.1 or make is with_lora
    assert_close(got, wanted)
    assert {*os.listdir(one)} == {*os.listdir(two)} - {"checkpoint-2", "checkpoint-4"}
    (name,) = (path.name for path in one.glob("*.safetensors"))
    assert_close(safetensors.torch.load_file(two / name), safetensors.torch.load_file(one / name))
    assert_close(sharded(train, tmp_path / "on", make, two / "checkpoint-2")[0], got, rtol=0, atol=0)
    if make is llama:
        assert_close(sharded(train, tmp_path / "fewer", make, two / "checkpoint-2", size=1)[0], got)


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    changes = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    changes.update(load_best_model_at_end=True, metric_for_best_model="peaks_early")
    got, wanted = sharded(train, tmp_path / "two", **changes)[0], alone(train, tmp_path / "one", **changes)
    assert_close(got, wanted)
    assert [path.name for path in (tmp_path / "two").glob("checkpoint-*")] == ["checkpoint-2"]


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = regressor()

    def forward(self, x, y):
        return {"loss": (self.net(x) - y).square().mean()}


def test_a_plain_module_with_its_own_optimizer(tmp_path):
    def job(folder):
        model, data = Regression(), [{"x": x[0], "y": x[1]} for x in torch.randn(16, 2, 8)]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        kind = Trainer if rank_count() > 1 else transformers.Trainer
        trainer = kind(model, arguments(folder), train_dataset=data, optimizers=(optimizer, None))
        trainer.train()
        trainer.save_model()
        return safetensors.torch.load_file(folder / "model.safetensors")

    assert_close(sharded(job, tmp_path / "two")[1], alone(job, tmp_path / "one"))


def test_predicting_by_generating(tmp_path):
    def job(kind):
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        model = build(transformers.T5ForConditionalGeneration, transformers.T5Config(vocab_size=8, **sizes))
        options = {"predict_with_generate": True, "generation_max_length": 6, "bf16_full_eval": True}
        trainer = kind(model, arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **options))
        return trainer.predict(texts(8)).predictions

    assert_close(sharded(job, Seq2SeqTrainer)[0], alone(job, transformers.Seq2SeqTrainer))


def test_what_cannot_be_honoured_raises(tmp_path):
    def job():
        for changes, message in [
            ({"fsdp": True}, "fsdp is set"),
            ({"ddp_static_graph": True}, "DDP is not used"),
            ({"auto_find_batch_size": True}, "different sizes"),
            ({"accelerator_config": {"even_batches": False}}, "as many batches"),
            ({"optim": "adafactor"}, "does not work on shards"),
        ]:
            with pytest.raises(ValueError, match=message):
                Trainer(llama(), arguments(tmp_path, **changes), train_dataset=texts(8)).train()
        only_model = arguments(tmp_path, save_strategy="steps", max_steps=1, save_only_model=True)
        (trainer := Trainer(llama(), only_model, train_dataset=texts(8))).train()
        with pytest.raises(CheckpointError, match="cannot resume from it"):
            trainer.train(resume_from_checkpoint=True)

    sharded(job)


@cpu_only
def test_ranks_that_would_each_train_alone_raise(tmp_path):
    def job():
        with pytest.raises(ValueError, match="pass use_cpu=True"):
            Trainer(llama(), arguments(tmp_path, use_cpu=False))

    sharded(job)
