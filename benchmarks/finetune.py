"""Times whole `finetune` jobs beside a hand-written FSDP2 loop and the stock Trainer, on the same batches.

A job runs from loading the model to saving it, in processes that have imported their libraries. Ours also tokenizes;
the peers are handed their tokens.
"""

import argparse
import contextlib
import gc
import io
import itertools
import json
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from shardwise.finetune.data.batches import IGNORED
from shardwise.finetune.job import prepare
from shardwise.finetune.models import new_model, quieten
from shardwise.finetune.report import read_rows
from shardwise.finetune.request import Request
from shardwise.finetune.run import finetune
from shardwise.launcher import RankPool

LEARNING_RATE, DATA_TARGET = 5e-5, 0.03
LOSS_TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}  # of the mean over all steps, relative; GPUs compute in bf16


@dataclass(frozen=True)
class Row:
    model: str | dict  # a name, or the sizes of a Llama with random weights
    device: str
    ranks: int
    batch_size: int
    length: int
    steps: int
    targets: dict  # our speed over each peer's


def llama(width, inner, blocks, heads, key_heads, vocabulary):
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    return dict(zip(names.split(), (width, inner, blocks, heads, key_heads, vocabulary), strict=True))


ROWS = {
    "cpu": Row("distilbert/distilgpt2", "cpu", 2, 2, 32, 60, {"fsdp2-loop": 2, "trainer-ddp": 1}),
    "gpu-135m": Row(llama(576, 1536, 30, 9, 3, 49152), "cuda", 1, 8, 512, 350, {"trainer-fsdp2": 2}),
    "gpu-1b": Row(llama(2048, 8192, 16, 32, 8, 128256), "cuda", 1, 8, 512, 100, {"trainer-fsdp2": None}),
}


@dataclass(frozen=True)
class Result:
    mean_loss: float
    late_step_seconds: float  # the mean over the second half
    data_share: float | None = None
    seconds: float = 0.0
    peak_bytes: float = 0.0


def request_for(row, folder):
    return Request(
        out=folder / "out",
        model=row.model if isinstance(row.model, str) else str(folder / "model"),
        data=(folder / "text.txt",),
        device=row.device,
        steps=row.steps,
        batch_size=row.batch_size,
        sequence_length=row.length,
        learning_rate=LEARNING_RATE,
        save_every=0,
        sample_tokens=0,
    )


def set_up(row, folder):
    """Writes the text, the model if it is new, and the peers' batches."""
    if dist.get_rank():
        return
    quieten()
    text, characters = "".join(topics.values()), 4 * row.steps * row.batch_size * row.length
    (folder / "text.txt").write_text((text * (1 + characters // len(text)))[:characters], encoding="utf-8")
    if not isinstance(row.model, str):
        config = transformers.LlamaConfig(**row.model, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0)
        torch.manual_seed(0)
        with torch.device(row.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model(
            torch.ones(1, 8, dtype=torch.long, device=row.device)
        ).logits.sum().backward()  # starts the GPU's libraries
        model.save_pretrained(folder / "model")
        new_model([text]).tokenizer.save_pretrained(folder / "model")
    batches = itertools.islice(prepare(request_for(row, folder), folder).batches.after(0), row.steps)
    tokens, targets, _ = np.concatenate([batch.arrays() for batch in batches], axis=1)
    np.save(folder / "batches.npy", np.stack([tokens, np.roll(targets, 1, axis=1)], axis=1))


def ours(row, folder):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        finetune(request_for(row, folder))
    steps, summary = (
        list(read_rows(folder / "out/metrics.jsonl")),
        json.loads((folder / "out/summary.json").read_text()),
    )
    late = statistics.mean(
        summary["tokens"] / row.steps / step["tokens_per_second"] for step in steps[row.steps // 2 :]
    )
    share = summary["data_seconds"] / row.steps / late
    return Result(statistics.mean(step["loss"] for step in steps), late, share)


def load_plainly(row, folder):
    """Without dropout, as ours is."""
    config = transformers.AutoConfig.from_pretrained(name := request_for(row, folder).model)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith("pdrop")} | {"use_cache": False})
    return transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)


class LateClock(transformers.TrainerCallback):
    def __init__(self, row):
        self.row, self.times = row, []

    def on_step_end(self, args, state, control, **_):
        self.note(state.global_step)

    def note(self, step):
        if step in (self.row.steps // 2, self.row.steps):
            torch.get_device_module(self.row.device).synchronize()
            self.times.append(time.perf_counter())

    def step_seconds(self):
        return (self.times[1] - self.times[0]) / (self.row.steps - self.row.steps // 2)


def save_gathered(model, folder):
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "out", state_dict=weights)


def fsdp2_loop(row, folder):
    model, mesh, clock = load_plainly(row, folder), init_device_mesh(row.device, (row.ranks,)), LateClock(row)
    for module in [*(each for each in model.modules() if type(each).__name__ in model._no_split_modules), model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    optimizer, total = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True), 0
    for step, batch in enumerate(torch.from_numpy(np.load(folder / "batches.npy")).split(row.batch_size), 1):
        tokens, labels = batch.chunk(row.ranks)[dist.get_rank()].to(row.device).unbind(1)
        loss = model(
            input_ids=tokens, labels=labels, num_items_in_batch=(batch[:, 1] != IGNORED).sum() / row.ranks
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total += loss.detach()
        clock.note(step)
    save_gathered(model, folder)
    dist.all_reduce(total)
    return Result(total.item() / row.ranks / row.steps, clock.step_seconds())


def trainer(row, folder, shards):
    on_cpu, clock = row.device == "cpu", LateClock(row)
    fsdp2 = {"fsdp": True, "fsdp_config": {"version": 2, "reshard_after_forward": False}}
    arguments = transformers.TrainingArguments(
        folder / "out",
        max_steps=row.steps,
        per_device_train_batch_size=row.batch_size // row.ranks,
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        use_cpu=on_cpu,
        bf16=not on_cpu,
        dataloader_pin_memory=not on_cpu,
        save_strategy="no",
        logging_strategy="no",
        logging_nan_inf_filter=False,  # which would wait for the GPU in each step
        disable_tqdm=True,
        report_to=[],
        **(fsdp2 if shards else {"ddp_find_unused_parameters": False}),
    )
    examples = [
        {"input_ids": ids, "labels": labels} for ids, labels in torch.from_numpy(np.load(folder / "batches.npy"))
    ]
    stock = transformers.Trainer(load_plainly(row, folder), arguments, train_dataset=examples, callbacks=[clock])
    stock.remove_callback(transformers.PrinterCallback)
    loss = stock.train().training_loss
    if not isinstance(stock.model_wrapped, FSDPModule if shards else torch.nn.parallel.DistributedDataParallel):
        raise RuntimeError(f"The Trainer ran a {type(stock.model_wrapped).__name__}, which is not the peer wanted.")
    save_gathered(stock.model, folder)
    dist.all_reduce(total := torch.tensor(loss, device=row.device))
    return Result(total.item() / row.ranks, clock.step_seconds())


ENGINES = {
    "shardwise": ours,
    "fsdp2-loop": fsdp2_loop,
    "trainer-ddp": partial(trainer, shards=False),
    "trainer-fsdp2": partial(trainer, shards=True),
}


def timed(engine, row, folder):
    quieten()
    gc.collect()
    if row.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    dist.all_reduce(torch.ones(1, device=row.device))
    start, result = time.perf_counter(), ENGINES[engine](row, folder)
    return replace(result, seconds=time.perf_counter() - start, peak_bytes=torch.cuda.max_memory_reserved())


def start_ranks(row):
    """The command asks for huge pages, so every engine gets them."""
    return RankPool(
        row.ranks, row.device, lambda rank: {"THP_MEM_ALLOC_ENABLE": os.getenv("THP_MEM_ALLOC_ENABLE", "1")}
    )


def measure(engine, row, folder, pool):
    """On the CPU, memory is the peak of the ranks' summed PSS, which counts a shared page once."""
    ranks, samples, done = [psutil.Process(pid) for pid in pool.run(os.getpid)], [], threading.Event()

    def sample():
        with contextlib.suppress(psutil.Error):
            while row.device == "cpu" and not done.wait(0.2):
                samples.append(sum(rank.memory_full_info().pss for rank in ranks))

    (sampler := threading.Thread(target=sample)).start()
    try:
        result = pool.run(partial(timed, engine, row, folder))[0]
    finally:
        done.set()
        sampler.join()
    shutil.rmtree(folder / "out")
    return replace(result, peak_bytes=max(samples, default=result.peak_bytes))


def run_row(name, row, folder):
    """Gives whether the losses agree. Each line is printed when it is known."""
    tokens, results = row.batch_size * row.length, {}
    print(f"\n### {name}: {row.steps} steps of {row.batch_size} x {row.length}, {row.ranks} {row.device} ranks\n")
    print(
        "| Engine | Job, s | Tokens/s, whole job | Tokens/s, second half | Peak MiB | Mean loss |\n|---|" + "---:|" * 5
    )
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(start_ranks(row))
        pool.run(partial(set_up, row, folder))
        for engine in ("shardwise", *row.targets):
            if row.device == "cpu":  # memory is read from the processes, so each engine needs new ones
                pool.close()
                pool = stack.enter_context(start_ranks(row))
            results[engine] = found = measure(engine, row, folder, pool)
            speeds = f"{tokens * row.steps / found.seconds:,.0f} | {tokens / found.late_step_seconds:,.0f}"
            memory = f"{found.peak_bytes / 2**20:,.0f}"
            print(f"| {engine} | {found.seconds:.1f} | {speeds} | {memory} | {found.mean_loss:.4f} |", flush=True)
    mine = results.pop("shardwise")
    print()
    for engine, peer in results.items():
        ratio, target = peer.seconds / mine.seconds, row.targets[engine]
        verdict = f" (target {target}x, {'met' if ratio >= target else 'MISSED'})" if target else ""
        print(
            f"- over {engine}: {ratio:.2f}x the speed{verdict}, {peer.late_step_seconds / mine.late_step_seconds:.2f}x "
            f"in the second half, {mine.peak_bytes / peer.peak_bytes:.2f}x the memory"
        )
    verdict = "met" if mine.data_share < DATA_TARGET else "MISSED"
    print(f"- reading batches: {mine.data_share:.2%} of a step (target {DATA_TARGET:.0%}, {verdict})")
    agree = all(abs(peer.mean_loss / mine.mean_loss - 1) <= LOSS_TOLERANCE[row.device] for peer in results.values())
    print(f"- losses: {'agree' if agree else 'DIFFER'}", flush=True)
    return agree


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"from {', '.join(ROWS)}; default: cpu")
    for option in ("--steps", "--batch-size", "--length"):
        parser.add_argument(option, type=int, default=argparse.SUPPRESS, help="default: the row's")
    changes = vars(parser.parse_args())
    if unknown := set(names := changes.pop("rows") or ["cpu"]) - set(ROWS):
        parser.error(f"unknown rows {sorted(unknown)}; choose from {', '.join(ROWS)}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    agreed = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            agreed.append(run_row(name, replace(ROWS[name], **changes), Path(folder)))
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
