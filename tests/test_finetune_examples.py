"""The files in examples/finetune, with a tiny model and a stand-in for Slurm."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from finetuning import read_metrics, save_tiny_model
from forks import OTHERS, python_command
from torch.testing import assert_close

from shardwise.cli import _parser
from shardwise.cli.finetune import request_from
from shardwise.cli.slurm import rank_variables
from shardwise.errors import InputError
from shardwise.finetune.config_file import as_toml
from shardwise.finetune.request import Request

EXAMPLES = Path(__file__).parent.parent / "examples/finetune"
SRUN = """#!/bin/sh
shift
export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST='127.0.0.[1]' SLURM_NODEID=0
export SLURM_STEP_TASKS_PER_NODE=2
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""


def script_of(*command):
    return f'#!/bin/sh\nexec {shlex.join(command)} "$@"'


def test_torchrun_and_slurm_train_alike(tmp_path):
    model = save_tiny_model(tmp_path / "tiny", "llama", intermediate_size=48)
    commands = {
        "srun": SRUN,
        "shardwise": script_of(sys.executable, "-m", "shardwise"),
        "torchrun": script_of(*python_command(*OTHERS), "-m", "torch.distributed.run", "--local-addr=127.0.0.1"),
    }
    for name, script in commands.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o700)
    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment = {**os.environ, **settings, "RANKS_PER_HOST": "2", "FIRST_HOST": "127.0.0.1", "PORT": "0"}
    runs = []
    for script in ("torchrun.sh", "slurm.sbatch"):
        flags = ["--config", EXAMPLES / "chat.toml", "--model", model, "--out", out := tmp_path / f"{script}.run"]
        command = ["bash", EXAMPLES / script, *flags, "--steps", "5", "--sample-tokens", "0"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0 and "2 cpu ranks" in done.stdout, done.stderr
        runs.append([row["loss"] for row in read_metrics(out, "evaluations.jsonl")])
        assert runs[-1][-1] < runs[-1][0] and (out / "adapter").is_dir()
    assert_close(*runs)


STEP = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "rack[2-3]-gpu[07,09],other",
}


def test_only_the_tasks_of_a_slurm_step_are_ranks():
    found = rank_variables(STEP)
    wanted = {
        "RANK": "17",
        "WORLD_SIZE": "20",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "rack2-gpu07",
    }
    assert wanted.items() <= found.items()
    assert found["MASTER_PORT"] != rank_variables({**STEP, "SLURM_STEP_ID": "2"})["MASTER_PORT"]
    assert rank_variables({"SLURM_JOB_ID": "77", "SLURM_NTASKS": "20", "SLURM_PROCID": "0"}) == {}  # a batch script
    for name, value in {"RANK": "3", "SLURM_PTY_PORT": "1", "SLURM_STEP_NUM_TASKS": "1"}.items():
        assert rank_variables({**STEP, name: value}) == {}
    with pytest.raises(InputError, match="torchrun"):
        rank_variables({**STEP, "SLURM_NODEID": "3"})


def request_of(*arguments):
    options = vars(_parser().parse_args(["finetune", *map(str, arguments)]))
    return request_from(options.pop("run").args[0], options)


def test_flags_override_the_file_and_saved_settings_read_back(tmp_path):
    flags = ["--steps", 7, "--no-lora", "--eval-data", tmp_path, '--sample-prompt=-"é"\\\n\x7f😀', "--separator", "tab"]
    request = request_of("--config", EXAMPLES / "chat.toml", "--out", tmp_path, *flags)
    assert (request.steps, request.epochs, request.holdout, request.uses_lora) == (7, None, 0, False)
    assert (request.data, request.schedule) == ((EXAMPLES / "bakery.jsonl",), "cosine")
    (tmp_path / "saved.toml").write_text(as_toml(request))
    assert request_of("--config", tmp_path / "saved.toml") == request
    assert request_of("--config", tmp_path / "saved.toml", "--lora-rank", 2).lora is None
    assert request_of("--out", "run") == Request(out=Path("run"))
