"""Times a step through each integration beside shardwise's own loop, on one model, data and optimizer."""

import argparse
import gc
import itertools
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from importlib.util import find_spec

import torch
import torch.distributed as dist
import transformers

import shardwise

WARM_UP_STEPS, RATE = 5, 1e-4


class Job:
    """What each way of training gets. All clip, run fused AdamW and, on a GPU, autocast to bfloat16."""

    def __init__(self, model, data, size, is_stock=False):
        """`is_stock` asks for each library's own DDP."""
        self.model, self.data, self.size, self.is_stock = model, data, size, is_stock
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.on_gpu, self.steps, self.times = self.device == "cuda", len(data) // size // dist.get_world_size(), []

    def loader(self, data=None):
        return torch.utils.data.DataLoader(self.data if data is None else data, self.size)

    def optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), RATE, fused=self.is_stock or None)

    def tick(self):
        if self.on_gpu:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def lightning_options(self):
        from shardwise.integrations.lightning import ShardwiseStrategy

        precision = "bf16-mixed" if self.on_gpu else "32-true"
        strategy = "ddp" if self.is_stock else ShardwiseStrategy()
        return {"strategy": strategy, "devices": dist.get_world_size(), "precision": precision}


def llama_job(arguments):
    config = transformers.LlamaConfig(
        vocab_size=32000 if torch.cuda.is_available() else 8192,
        hidden_size=arguments.width,
        intermediate_size=arguments.width * 7 // 2,
        num_hidden_layers=arguments.blocks,
        num_attention_heads=max(arguments.width // 64, 1),
        use_cache=False,
    )
    torch.manual_seed(0)
    count = (WARM_UP_STEPS + arguments.steps) * arguments.batch * dist.get_world_size()
    data = [{"input_ids": x, "labels": x} for x in torch.randint(config.vocab_size, (count, arguments.length))]
    return Job(transformers.LlamaForCausalLM(config), data, arguments.batch)


def own_loop(job):
    model = shardwise.auto_shard(job.model)
    optimizer = shardwise.optim.AdamW(model.parameters(), RATE)
    for batch in job.loader(job.data[dist.get_rank() :: dist.get_world_size()]):
        with torch.autocast(job.device, torch.bfloat16, enabled=job.on_gpu):
            loss = model(**batch).loss
        loss.backward()
        shardwise.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        job.tick()


def accelerate(job):
    from accelerate import Accelerator as Stock

    from shardwise.integrations.accelerate import Accelerator

    kind = Stock if job.is_stock else Accelerator
    accelerator = kind(mixed_precision="bf16" if job.on_gpu else "no", cpu=not job.on_gpu)
    model, optimizer, loader = accelerator.prepare(job.model, job.optimizer(), job.loader())
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        job.tick()


def transformers_trainer(job):
    from shardwise.integrations.transformers import Trainer

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            job.tick()

    settings = {"max_steps": job.steps, "learning_rate": RATE, "bf16": job.on_gpu, "use_cpu": not job.on_gpu}
    settings |= {"ddp_find_unused_parameters": False} if job.is_stock else {}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=job.size, save_strategy="no", disable_tqdm=True, **settings
        )
        kind = transformers.Trainer if job.is_stock else Trainer
        trainer = kind(job.model, arguments, train_dataset=job.data, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def lightning_trainer(job):
    from shardwise.integrations.lightning.library import pl

    class Task(pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, *_):
            job.tick()

        def configure_optimizers(self):
            return job.optimizer()

    (task := Task()).model = job.model
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    pl.Trainer(max_epochs=1, gradient_clip_val=1.0, **quiet, **job.lightning_options()).fit(task, job.loader())


def lightning_fabric(job):
    from shardwise.integrations.lightning.library import fabric

    (runner := fabric.Fabric(**job.lightning_options())).launch()
    model, optimizer = runner.setup(job.model, job.optimizer())
    for batch in runner.setup_dataloaders(job.loader()):
        runner.backward(model(**batch).loss)
        runner.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
        job.tick()


WAYS = {
    "own loop": (own_loop, "torch"),
    "Accelerator": (accelerate, "accelerate"),
    "transformers Trainer": (transformers_trainer, "accelerate"),
    "Lightning Trainer": (lightning_trainer, "pytorch_lightning"),
    "Fabric": (lightning_fabric, "pytorch_lightning"),
}


def step_seconds(way, job, warm_up=WARM_UP_STEPS):
    environment = dict(os.environ)
    gc.collect()
    way(job)
    os.environ.update(environment)  # Lightning removes WORLD_SIZE
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
    return [end - start for start, end in itertools.pairwise(job.times[warm_up - 1 :])]


def measure_rank(arguments):
    """The ways take turns, so that a change in the machine's speed reaches them all."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    seconds = {name: [] for name, (_, library) in WAYS.items() if find_spec(library)}
    for _, name in itertools.product(range(arguments.rounds), seconds):
        seconds[name] += step_seconds(WAYS[name][0], llama_job(arguments))
    return {name: statistics.median(found) for name, found in seconds.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.integrations", description=__doc__)
    on_gpu = torch.cuda.is_available()
    defaults = {"width": 768, "blocks": 12, "batch": 8, "length": 512, "ranks": torch.cuda.device_count()}
    defaults = defaults if on_gpu else {"width": 256, "blocks": 4, "batch": 2, "length": 64, "ranks": 2}
    for option, default in {**defaults, "steps": 20, "rounds": 3}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    arguments = parser.parse_args()
    results = shardwise.launch(partial(measure_rank, arguments), arguments.ranks)
    print(", ".join(f"{option} {value}" for option, value in vars(arguments).items()))
    own = max(found["own loop"] for found in results)
    for name in WAYS:
        if name in results[0]:
            step = max(found[name] for found in results)
            print(f"{name:<22}{step * 1000:8.1f} ms {step / own:6.2f}x")
        else:
            print(f"{name:<22}not installed")
