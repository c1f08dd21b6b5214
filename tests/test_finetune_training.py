"""`shardwise finetune` on conversations, against one plain process that takes one unpacked example at a time."""

import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from finetuning import TEXT, read_metrics, save_tiny_model, tiny_config, write_jsonl
from offloading import some_gpu
from ranks import COLLECTIVE_MODES, DEVICE, ONE_MODE, USUAL_MODES, on_ranks, run_on_ranks
from steps import with_graphs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise
from shardwise.cli import main
from shardwise.errors import InputError
from shardwise.finetune import training
from shardwise.finetune.attention import MASKLESS, drop_needless_masks
from shardwise.finetune.job import prepare
from shardwise.finetune.memory import Fit
from shardwise.finetune.models import ModelSource
from shardwise.finetune.packing import KNOWN_TO_PACK, check_apart
from shardwise.finetune.placing import sharded_model
from shardwise.finetune.request import Request
from shardwise.finetune.run import finetune
from shardwise.finetune.schedule import Schedule

WORDS, LENGTH, STEPS = [word for word in TEXT.split() if word.isalpha()], 96, 4
RATES = [5e-5, 1e-4, 1e-4, 5e-5]
FLAGS = ["--steps", STEPS, "--learning-rate", 1e-4, "--schedule", "linear", "--warmup", 2, "--weight-decay", 2]


def conversation(number):
    """Replies differ much in length, so a mean of means is far from the mean over tokens."""
    sizes = [2, 1 + number % 3 * 9, 3, 1 + number % 2][: 2 + 2 * (number % 4 == 0)]
    contents = [" ".join(WORDS[40 * number + 9 * turn :][:size]) for turn, size in enumerate(sizes)]
    return [{"role": ["user", "assistant"][turn % 2], "content": content} for turn, content in enumerate(contents)]


TRAINING, HELD_OUT = [conversation(number) for number in range(14)], [conversation(number) for number in range(14, 19)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_tiny_model(folder / "llama", "llama", intermediate_size=48, initializer_range=0.2)
    save_tiny_model(folder / "mpt", "mpt", initializer_range=0.2)
    for name, conversations in (("train", TRAINING), ("held", HELD_OUT)):
        write_jsonl(folder / f"{name}.jsonl", [{"messages": messages} for messages in conversations])
    return folder


def sharing_a_gpu():
    return mock.patch("shardwise.finetune.job.check_ranks")


def run_on(size, *arguments):
    def run():
        with sharing_a_gpu():
            return main(["finetune", *map(str, arguments)])

    statuses = run_on_ranks(size, USUAL_MODES[size % 2], run)
    assert len(set(statuses)) == 1
    return statuses[0]


def flags_for(files, out, model="llama"):
    """Each step takes all the data, so the plain run needs to know nothing of rows and their order."""
    data, held = files / "train.jsonl", files / "held.jsonl"
    out.mkdir()
    request = Request(out=out, model=str(files / model), data=(data,), sequence_length=LENGTH, device="cpu")
    dataset = prepare(request, out).dataset
    assert dataset.is_packed == (model == "llama")
    sizes = ["--sequence-length", LENGTH, "--batch-size", dataset.training.count, "--precision", "fp32"]
    return ["--model", files / model, "--data", data, "--eval-data", held, "--out", out, *sizes, *FLAGS]


def mean_loss(model, tokenizer, conversations):
    losses = []
    for messages in conversations:
        tokens, labels = [], []
        for message in messages:
            head, body = (tokenizer.encode(text) for text in (f"{message['role']}:\n", f"{message['content']}<|end|>"))
            tokens += head + body
            labels += [-100] * len(head) + (body if message["role"] == "assistant" else [-100] * len(body))
        tokens, labels = torch.tensor([tokens, labels], device=DEVICE)
        losses.append(
            F.cross_entropy(model(tokens[None]).logits[0, :-1], labels[1:], reduction="none")[labels[1:] >= 0]
        )
    return torch.cat(losses).mean()


def assert_like_a_plain_run(out, folder, adapt=lambda model: model):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    model, rows = adapt(model).to(DEVICE), []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW([{"params": [weight], "weight_decay": 2 * (weight.ndim > 1)} for weight in weights])
    held_out = [mean_loss(model, tokenizer, HELD_OUT).item()]
    for rate in RATES:
        for group in optimizer.param_groups:
            group["lr"] = rate
        (loss := mean_loss(model, tokenizer, TRAINING)).backward()
        rows.append([loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item(), rate])
        optimizer.step()
        optimizer.zero_grad()
        held_out.append(mean_loss(model, tokenizer, HELD_OUT).item())
    got = [[row["loss"], row["gradient_norm"], row["learning_rate"]] for row in read_metrics(out)]
    assert_close(torch.tensor(got), torch.tensor(rows))
    assert_close(torch.tensor([row["loss"] for row in read_metrics(out, "evaluations.jsonl")]), torch.tensor(held_out))
    whole = model.merge_and_unload() if isinstance(model, peft.PeftModel) else model
    assert_close(AutoModelForCausalLM.from_pretrained(out / "model").state_dict(), whole.cpu().state_dict())

    written = json.loads((out / "summary.json").read_text())["sample"]
    assert written["prompt"] in [f"user:\n{messages[0]['content']}<|end|>assistant:\n" for messages in HELD_OUT]
    prompt = tokenizer(written["prompt"], return_tensors="pt").input_ids
    reply = whole.generate(prompt, max_new_tokens=40, do_sample=False)[0, prompt.shape[1] :]
    assert written["reply"] == tokenizer.decode(reply, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("size", "model", "more"),
    [
        (2, "llama", []),
        (3, "llama", ["--micro-batch-size", 1, "--activation-checkpointing", "on"]),
        (2, "llama", ["--tensor-parallel", 2, "--micro-batch-size", 3, "--activation-checkpointing", "on"]),
        (2, "mpt", ["--micro-batch-size", 2]),
    ],
)
def test_the_result_is_a_plain_runs_however_the_work_is_divided(tmp_path, files, size, model, more):
    out = tmp_path / "run"
    assert run_on(size, *flags_for(files, out, model), *more) == 0
    assert_like_a_plain_run(out, files / model)


def test_a_planned_layout_with_offload_gives_a_plain_runs_result(tmp_path, files):
    flags = flags_for(files, out := tmp_path / "run")

    def run():
        fit = Fit(micro_batch_size=2, shard_ranks=1, recomputes=True, offloads=True)
        no_room = mock.patch("shardwise.offload.automatic.usable_gpu_memory", return_value=1)  # so all leaves
        with sharing_a_gpu(), some_gpu(), mock.patch("shardwise.finetune.job.choose_fit", return_value=fit), no_room:
            return main(["finetune", *map(str, flags)])

    assert run_on_ranks(2, COLLECTIVE_MODES[0], run) == [0, 0]
    assert_like_a_plain_run(out, files / "llama")


def test_lora_matches_peft_and_resumes_from_its_saved_settings(tmp_path, files):
    more = ["--lora-rank", 4, "--activation-checkpointing", "on", "--save-every", 3, "--tensorboard"]
    out = tmp_path / "run"
    assert run_on(2, *flags_for(files, out), *more) == 0
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    assert_like_a_plain_run(out, files / "llama", lambda model: peft.get_peft_model(model, config))
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter").merge_and_unload()
    assert_close(adapted.state_dict(), AutoModelForCausalLM.from_pretrained(out / "model").state_dict())
    saved = sum(path.stat().st_size for path in (out / "checkpoints/step-3").iterdir())
    assert saved < (out / "model/model.safetensors").stat().st_size

    names = ("model/model.safetensors", "adapter/adapter_model.safetensors", "evaluations.jsonl")
    unbroken = [(out / name).read_bytes() for name in names]
    shutil.rmtree(out / "model")
    assert run_on(2, "--config", out / "settings.toml") == 0
    assert [(out / name).read_bytes() for name in names] == unbroken
    assert json.loads((out / "summary.json").read_text())["steps"] == 1
    logged = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("train/loss")
    assert [(each.step, each.value) for each in logged] == [(row["step"], row["loss"]) for row in read_metrics(out)]
    assert run_on(2, "--config", out / "settings.toml", "--lora-rank", 8) == 2


@on_ranks(2, modes=ONE_MODE)
def test_activation_checkpointing_keeps_less_for_backward(rank, tmp_path, files):
    (scratch := tmp_path / str(rank)).mkdir()
    kept = {}
    for choice in ("auto", "on"):
        data, sizes = (files / "train.jsonl",), kept.setdefault(choice, [])
        request = Request(out=tmp_path, model=str(files / "llama"), data=data, activation_checkpointing=choice)
        with sharing_a_gpu():
            model = sharded_model(prepare(request, scratch))
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.nbytes) or t, lambda t: t):
            logits = model(torch.ones(8, 64, dtype=torch.long, device=DEVICE), use_cache=False).logits
        logits.sum().backward()
    assert sum(kept["on"]) < sum(kept["auto"]) / 3


@on_ranks(1, modes=ONE_MODE)
@pytest.mark.parametrize("flags", [{"packing": "off"}, {"lora": True, "activation_checkpointing": "on"}])
def test_a_graph_replays_the_step(rank, tmp_path, files, flags):
    data, losses = (files / "train.jsonl",), []
    flags = {"steps": 9, "batch_size": 3, "micro_batch_size": 2, "schedule": "cosine", "precision": "fp32", **flags}
    job = prepare(Request(out=tmp_path, model=str(files / "llama"), data=data, **flags), tmp_path)
    with pytest.MonkeyPatch.context() as patch, with_graphs():
        if DEVICE == "cpu":  # where the engine, our optimizer and our clipping look at values, since that is free
            load = AutoModelForCausalLM.from_pretrained
            patch.setattr(ModelSource, "load", lambda self, change, **_: change(load(self.name)))
            patch.setattr(training, "AdamW", torch.optim.AdamW)
            patch.setattr(training, "clip_grad_norm_", torch.nn.utils.clip_grad_norm_)
        for speed_up in (lambda step, *_: step, lambda step, *_: shardwise.compile(step, kernels=False)):
            patch.setattr(training, "sped_up", speed_up)
            trainer = training.Trainer(job, sharded_model(job))
            losses.append([trainer.step(*each) for each in zip(range(1, 10), trainer.shares_after(0), strict=False)])
    assert trainer.update.tier == 3, trainer.update.explain()
    assert_close(*losses)


@on_ranks(2, modes=ONE_MODE)
def test_what_one_host_finds_wrong_is_raised_on_all(rank, tmp_path, files):
    def attempt(data, model="llama", **flags):
        with sharing_a_gpu():
            finetune(Request(out=tmp_path / "run", model=str(files / model), data=(files / data,), **flags))

    with pytest.raises(InputError, match=r"Rank 1: .*absent.jsonl does not exist"):
        attempt(["train.jsonl", "absent.jsonl"][rank])
    with pytest.raises(InputError, match=r"The ranks differ. On rank 0, --data is"):
        attempt(["train.jsonl", "held.jsonl"][rank])
    with pytest.raises(InputError, match=r"no layer 'query'. Choose --lora-targets from .*'q_proj'"):
        attempt("train.jsonl", lora_targets=("v_proj", "query"))
    with pytest.raises(InputError, match="Pass --packing off"):
        attempt("train.jsonl", "mpt", packing="on")
    dist.barrier()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("model_type", KNOWN_TO_PACK)
def test_a_model_that_is_packed_reads_each_example_as_if_alone(model_type):
    small = dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 8)
    config = tiny_config(model_type, vocab_size=64, num_key_value_heads=2, head_dim=16, rotary_dim=8, **small)
    config.sliding_window = 4
    torch.manual_seed(0)
    model, tokens = AutoModelForCausalLM.from_config(config).eval(), torch.randint(64, (1, 16))
    together = model(tokens, position_ids=torch.tensor([[*range(6), *range(10)]]), use_cache=False).logits
    assert_close(together[:, 6:], model(tokens[:, 6:]).logits)
    check_apart(model, "cpu")
    must_slide = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    for window in [4] if must_slide else [4, 0 if model_type == "qwen2_moe" else None]:
        config.sliding_window = window
        model = AutoModelForCausalLM.from_config(config).eval()
        masked = model(tokens).logits
        drop_needless_masks(model)
        assert_close(model(tokens, use_cache=False).logits, masked)
        assert model_type != "llama" or (model.config._attn_implementation == MASKLESS) == (window is None)


def test_the_schedules_shapes():
    def rates(shape, warmup):
        return [Schedule(shape, 4.0, warmup, 6).rate(step) for step in range(1, 7)]

    assert rates("constant", 4) == [1, 2, 3, 4, 4, 4]
    assert rates("linear", 2) == [2, 4, 4, 3, 2, 1]
    assert rates("cosine", 3) == pytest.approx([4 / 3, 8 / 3, 4, 4, 3, 1])
