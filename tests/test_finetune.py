"""`shardwise finetune`."""

import contextlib
import dataclasses
import io
import itertools
import json
import math
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree as ElementTree
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import transformers
from finetuning import TEXT, read_metrics, save_tiny_model
from ranks import DEVICE, ONE_MODE, on_ranks, run_on_ranks
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, GPT2Config

from shardwise.checkpoint.shard_file import checksum
from shardwise.cli import main
from shardwise.errors import InputError
from shardwise.finetune.job import prepare
from shardwise.finetune.request import Request
from shardwise.finetune.resuming import open_run
from shardwise.finetune.settings import check_settings
from shardwise.finetune.speed import sped_up
from shardwise.launcher import default_ranks


def run_command(*arguments):
    command = [sys.executable, "-m", "shardwise", "finetune", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def run_on_pool(size, *arguments):
    """The same, on ranks that have started already. Gives what rank 0 printed."""

    def run():
        with contextlib.redirect_stdout(io.StringIO()) as printed, mock.patch("shardwise.finetune.job.check_ranks"):
            assert main(["finetune", *map(str, arguments)]) == 0
        return printed.getvalue()

    return run_on_ranks(size, ONE_MODE[0], run)[0]


def changed(job, **flags):
    return dataclasses.replace(job, request=dataclasses.replace(job.request, **flags))


def train_plainly(request, scratch, device):
    """One process and PyTorch alone, on the same batches."""
    job = prepare(request, scratch)
    model = AutoModelForCausalLM.from_pretrained(request.model, dtype=torch.float32).to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), job.schedule.peak, weight_decay=0), []
    for batch in itertools.islice(job.batches.after(0), job.steps):
        tokens = torch.from_numpy(batch.arrays()[0]).to(device)
        loss = model(tokens, labels=tokens.masked_fill(tokens == 0, -100)).loss  # the text has no token 0
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("gpt2"), "gpt2", n_positions=64)


@pytest.fixture
def text_file(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


def test_the_default_job_learns_and_leaves_a_model(tmp_path):
    done = run_command("--out", tmp_path / "run")
    rows = read_metrics(tmp_path / "run")
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    assert rows[-1]["loss"] < rows[0]["loss"] - 1.5
    assert "tokens/s" in done.stderr and "loss" in done.stderr
    names = ["loss.svg", "metrics.jsonl", "model", "settings.json", "settings.toml", "summary.json"]
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == names
    (curve,) = ElementTree.parse(tmp_path / "run/loss.svg").findall("{*}polyline")
    heights = [float(point.split(",")[1]) for point in curve.get("points").split()]
    assert np.corrcoef(heights, [row["loss"] for row in rows])[0, 1] < -0.9999
    assert all(word in done.stdout for word in ("tokens/s", "Peak memory", "Sample"))
    exec(done.stdout.splitlines()[-1].strip(), loaded := {"transformers": transformers})

    model, tokenizer = loaded["model"], AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert model.config.architectures == ["LlamaForCausalLM"]
    tokens = tokenizer("".join(topics.values())[:400], return_tensors="pt").input_ids
    assert model(tokens, labels=tokens).loss < rows[0]["loss"] - 1.5


@pytest.mark.parametrize("how", ["launched", "grid"])
@pytest.mark.usefixtures("quick_starts")
def test_losses_and_weights_match_a_plain_run(tmp_path, tiny_gpt2, text_file, how):
    flags = ["--model", tiny_gpt2, "--data", text_file, "--out", tmp_path]
    flags += ["--steps", 6, "--batch-size", 5, "--precision", "fp32"]
    if how == "grid":
        run_on_pool(4, *flags, "--tensor-parallel", 2)
    else:
        run_command(*flags, "--ranks", 2 if DEVICE == "cpu" else 1)
    request = Request(out=tmp_path, model=tiny_gpt2, data=(text_file,), steps=6, batch_size=5)
    plain, losses = train_plainly(request, tmp_path, DEVICE)
    assert_close(torch.tensor([row["loss"] for row in read_metrics(tmp_path)]), torch.tensor(losses))
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict(), plain.cpu().state_dict())


@pytest.mark.usefixtures("quick_starts")
def test_a_stopped_run_resumes_bit_for_bit(tmp_path, tiny_gpt2, text_file, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as the pool's ranks have
    flags, size = ["--model", tiny_gpt2, "--data", text_file, "--steps", 57, "--save-every", 7], default_ranks(DEVICE)
    run_on_pool(size, *flags, "--out", unbroken := tmp_path / "unbroken")
    assert sorted(path.name for path in (unbroken / "checkpoints").iterdir()) == ["step-49", "step-56"]

    flags = ["finetune", *map(str, [*flags, "--out", out := tmp_path / "run"])]
    for number, rows in [(signal.SIGINT, 3), (signal.SIGKILL, 17), (signal.SIGTERM, 22)]:
        with subprocess.Popen([sys.executable, "-m", "shardwise", *flags], stderr=subprocess.PIPE, text=True) as run:
            while not (out / "metrics.jsonl").exists() or (out / "metrics.jsonl").read_text().count("\n") < rows:
                assert run.poll() is None, run.stderr.read()
                time.sleep(0.005)
            ranks = psutil.Process(run.pid).children() if number == signal.SIGKILL else []
            for process in (*ranks, run):
                process.send_signal(number)
            said = run.stderr.read()
        if number != signal.SIGKILL:
            assert run.returncode == 128 + number and f"resume after step {len(read_metrics(out))}." in said

    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert main([*flags, "--seed", "1", "--steps", "9"]) == 2
    assert "--steps was 57 and is now 9; --seed was 0 and is now 1" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    assert "Resuming after step" in run_on_pool(size, *flags[1:])
    losses = [[(row["step"], row["loss"]) for row in read_metrics(each)] for each in (out, unbroken)]
    assert losses[0] == losses[1]
    assert (out / "model/model.safetensors").read_bytes() == (unbroken / "model/model.safetensors").read_bytes()
    assert main(flags) == 0 and "has finished" in capsys.readouterr().out


@pytest.mark.usefixtures("quick_starts")
def test_a_run_that_blows_up_saves_nothing(tmp_path, tiny_gpt2, text_file, capfd):
    flags = ["--model", tiny_gpt2, "--data", text_file, "--out", tmp_path, "--ranks", 1, "--precision", "fp32"]
    assert main(["finetune", *map(str, flags), "--steps", "40", "--learning-rate", "1e30", "--save-every", "5"]) == 1
    said = capfd.readouterr().err
    assert "skipped a step" in said and "not finite in 11 steps in a row" in said
    assert read_metrics(tmp_path)[-1]["gradient_norm"] is None and len(read_metrics(tmp_path)) <= 12
    assert not (tmp_path / "model").exists() and not (tmp_path / "checkpoints").exists()


@on_ranks(2, modes=ONE_MODE)
def test_hosts_that_share_no_folder_train_without_checkpoints(rank, tmp_path, tiny_gpt2, text_file):
    (out := tmp_path / f"host-{rank}").mkdir()
    with mock.patch("shardwise.finetune.job._choose_ranks", lambda *_: 2):
        job = prepare(Request(out=out, model=tiny_gpt2, data=(text_file,)), out)
    with open_run(job, {"x": 1}) as saves:
        saves.after_step(500, is_last_chance=True)
    assert not (out / "checkpoints").exists()
    with pytest.raises(InputError, match="all hosts share"), open_run(changed(job, save_every=3), {}):
        pass


def test_a_compiled_run_has_the_same_losses(tmp_path, tiny_gpt2, text_file):
    flags = ["--steps", 9, "--ranks", 1, "--precision", "fp32", "--compile", "on"]
    run_on_pool(1, "--model", tiny_gpt2, "--data", text_file, "--out", tmp_path, *flags)
    _, losses = train_plainly(Request(out=tmp_path, model=tiny_gpt2, data=(text_file,), steps=9), tmp_path, DEVICE)
    assert_close(torch.tensor([row["loss"] for row in read_metrics(tmp_path)]), torch.tensor(losses))


def test_only_a_job_that_would_gain_is_compiled(tmp_path, tiny_gpt2, text_file):
    job = prepare(Request(out=tmp_path, model=tiny_gpt2, data=(text_file,), device="cpu"), tmp_path)
    for device, steps, flag, parameter_count, wanted in [
        ("cuda", 100, "auto", 10**6, None),
        ("cuda", 10_000, "auto", 10**6, {"kernels": False, "graph": True}),
        ("cuda", 100_000, "auto", 10**10, {"kernels": True, "graph": False}),
        ("cuda", 100_000, "off", 10**10, None),
        ("cpu", 100_000, "auto", 10**6, None),
    ]:
        job = dataclasses.replace(job, device=device, schedule=dataclasses.replace(job.schedule, steps=steps))
        with mock.patch("shardwise.finetune.speed.compile") as compile:
            sped_up(print, changed(job, compile=flag), parameter_count)
        assert (compile.call_args and compile.call_args.kwargs) == wanted


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--data", "absent.txt"], "does not exist"),
        (["--data", "empty.txt"], "is empty"),
        (["--data", "blank.txt"], "is empty"),
        (["--data", "latin.txt"], "not UTF-8"),
        (["--data", "wide.txt"], "not UTF-8"),
        (["--data", "one.txt"], "too short"),
        (["--data", "rows.JSONL"], "--text-column"),
        (["--data", "."], "both records"),
        (["--data", "earlier"], "has no file"),
        (["--data", "one.txt", "--text-column", "a"], "plain text"),
        (["--data", "two.txt", "--holdout", "0.1"], "nothing to train on"),
        (["--data", "two.txt", "--warmup", "5"], "the run has 1"),
        (["--data", "two.txt", "--chat-template", "two.txt"], "does not work as a chat template"),
        (["--steps", "3", "--epochs", "2"], "only one of --epochs and --steps"),
        (["--eval-every", "3"], "Add --holdout"),
        (["--no-lora", "--lora-rank", "4"], "LoRA is turned off"),
        (["--lora"], "Name one with --model"),
        (["--encoding", "base64"], "not an encoding"),
        (["--config", "absent.toml"], "cannot be read"),
        (["--config", "one.txt"], "not valid TOML"),
        (["--config", "typo.toml"], "Did you mean 'learning-rate'"),
        (["--config", "zero.toml"], "zero.toml: argument --steps: must be at least 1"),
        (["--model", "./absent"], "Cannot open the model"),
        (["--model", "bert"], "not a causal language model"),
        (["--model", "bare"], "needs a tokenizer and safetensors weights"),
        (["--ranks", "99", "--device", "cuda"], "need 99 GPUs"),
        (["--ranks", "3", "--batch-size", "2", "--device", "cpu"], "Raise --batch-size"),
        (["--ranks", "3", "--tensor-parallel", "2", "--device", "cpu"], "does not divide the 3 ranks"),
        (["--sequence-length", "99999"], "at most"),
        (["--steps", "0"], "at least 1"),
        (["--learning-rate", "nan"], "at least 0"),
        (["--out", "earlier"], "would be overwritten"),
        (["--out", "empty.txt/run"], "not a folder"),
    ],
)
def test_bad_input_gets_one_line_before_any_rank_starts(tmp_path, monkeypatch, capfd, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shardwise.finetune.run.launch", lambda *_, **__: pytest.fail("ranks were started"))
    files = {"empty.txt": b"", "blank.txt": b" \r\n", "latin.txt": b"caf\xe9 au lait", "one.txt": b"a"}
    files |= {"two.txt": b"{% if", "typo.toml": b"learning_rat = 1", "zero.toml": b"steps = 0"}
    for name, content in {**files, "wide.txt": "text".encode("utf-16-le"), "rows.JSONL": b"{}"}.items():
        Path(name).write_bytes(content)
    Path("earlier/model").mkdir(parents=True)
    BertConfig().save_pretrained("bert")
    GPT2Config().save_pretrained("bare")
    assert main(["finetune", "--out", "run", *arguments]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("shardwise: error:") and complaint in line
    assert not Path("run").exists()


def test_settings_from_before_a_flag_existed_still_fit(tmp_path, tiny_gpt2, text_file):
    job = prepare(Request(out=tmp_path, model=tiny_gpt2, data=(text_file,)), tmp_path)
    tokens = np.array(job.source.tokenizer(TEXT)["input_ids"], np.uint32)
    earlier = {"model": tiny_gpt2, "data": f"{len(tokens)} tokens with checksum {checksum(tokens)}", "seed": 0}
    earlier |= {"steps": math.ceil((len(tokens) - 1) / 63 / 8), "batch-size": 8, "sequence-length": 64}
    (tmp_path / "settings.json").write_text(json.dumps({**earlier, "learning-rate": 5e-5, "precision": job.precision}))
    check_settings(job)
    with pytest.raises(InputError, match="weight-decay was 0 and is now 1"):
        check_settings(changed(job, weight_decay=1))


def test_help_does_not_import_torch():
    code = "import sys, shardwise.cli as c; c._parser().format_help(); assert not {'torch', 'numpy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
