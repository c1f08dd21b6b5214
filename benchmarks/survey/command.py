"""From typing `shardwise finetune` to its first step, beside a script that is written by hand."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.survey.timing import Outcome
from shardwise.finetune.models import new_model, quieten
from shardwise.finetune.request import METRICS_FILE

ROUNDS, RANKS, TEXT_LENGTH = 3, "2", 100_000
SCRIPT = str(Path(__file__).with_name("script.py"))
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS")


def _seconds_until_written(command, path):
    environment = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    start, quiet = time.perf_counter(), dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([sys.executable, *command], env=environment, **quiet) as process:
        while process.poll() is None and not (path.exists() and path.stat().st_size):
            time.sleep(0.02)
        seconds = time.perf_counter() - start
    if process.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed.")
    return seconds


def first_step(case):
    quieten()
    model, text = case.folder / "model", case.folder / "text.txt"
    text.write_text("".join(topics.values())[:TEXT_LENGTH], encoding="utf-8")
    case.model().save_pretrained(model)
    new_model([text.read_text(encoding="utf-8")]).tokenizer.save_pretrained(model)
    flags = ["--ranks", RANKS, "--steps", "1", "--batch-size", "4", "--sequence-length", "32", "--sample-tokens", "0"]
    commands = [
        ["-m", "shardwise", "finetune", "--model", model, "--data", text, "--device", "cpu", *flags, "--out"],
        ["-m", "torch.distributed.run", "--nproc-per-node", RANKS, "--master-addr", "127.0.0.1", SCRIPT, model, text],
        [SCRIPT, model, text],
    ]
    seconds = [[] for _ in commands]
    for turn in range(ROUNDS):
        for number, command in enumerate(commands):
            out = case.folder / f"out-{turn}-{number}"
            seconds[number].append(_seconds_until_written([*command, out], out / METRICS_FILE))
    ours, peer, plain = (1000 * statistics.median(found) for found in seconds)
    return Outcome({"default": ours}, {"torchrun and FSDP2": peer}, plain)
