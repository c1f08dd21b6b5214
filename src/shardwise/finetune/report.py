"""What a run shows and records as it goes."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from shardwise.finetune.data.notes import printable
from shardwise.finetune.job import Job
from shardwise.finetune.plot import write_plot
from shardwise.finetune.request import EVALUATIONS_FILE, METRICS_FILE, PLOT_FILE, TENSORBOARD_FOLDER


class Report:
    """Does nothing, as on all ranks but the first."""

    def step(self, step: int, loss: float, gradient_norm: float, tokens: int) -> None:
        pass

    def evaluation(self, step: int, loss: float) -> None:
        pass


@contextmanager
def reporting(job: Job, steps_done: int) -> Iterator[Report]:
    """A progress bar, the metrics' files, and at the end the plot."""
    with ExitStack() as stack:
        stack.callback(_plot, job.out)
        yield _Recorder(job, steps_done, stack)


def announce(job: Job, parameter_count: int, trained_count: int, steps_done: int) -> None:
    data, size = job.dataset, job.request.tensor_parallel
    adapters = f", {trained_count / 1e6:,.1f}M in adapters" * (job.lora is not None)
    print(
        f"Training {printable(job.source.name or 'a new model')} ({parameter_count / 1e6:,.1f}M parameters{adapters}) "
        f"on {data.tokens.count:,} tokens: {job.steps} steps of {job.batch_size} x {job.length}, "
        f"{job.ranks} {job.device} rank{'s' * (job.ranks > 1)}{f' in tensor-parallel groups of {size}' * (size > 1)}, "
        f"{job.precision}"
    )
    if data.tokens.example_count > 1 or data.held_out:
        held = f", and {data.held_out.count:,} held out" if data.held_out else ""
        examples = f"{data.tokens.example_count:,} example{'s' * (data.tokens.example_count > 1)}"
        print(f"{examples}; {data.training.count:,}{' packed' * data.is_packed} sequences to train on{held}")
    measures = {
        f"{job.micro_batches} micro-batches": job.micro_batches > 1,
        "activation checkpointing": job.fit.recomputes,
        "offload to host memory": job.fit.offloads,
    }
    if any(measures.values()):
        print(f"Saving memory by {', '.join(name for name, is_used in measures.items() if is_used)}")
    print(f"Resuming after step {steps_done}\n" * bool(steps_done), end="", flush=True)


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open() as file:
            yield from map(json.loads, file)


class _Recorder(Report):
    def __init__(self, job: Job, steps_done: int, stack: ExitStack) -> None:
        self._job, self._board, self._held_out = job, None, ""
        # Later steps run again, and so does an evaluation after the last of these.
        self._metrics = stack.enter_context(_reopened(job.out / METRICS_FILE, lambda step: step <= steps_done))
        if job.dataset.held_out:
            path = job.out / EVALUATIONS_FILE
            self._evaluations = stack.enter_context(_reopened(path, lambda step: step < steps_done))
        if job.request.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = stack.enter_context(SummaryWriter(job.out / TENSORBOARD_FOLDER, purge_step=steps_done + 1))
        bar = tqdm(total=job.steps, initial=steps_done, unit="step", mininterval=0.5, dynamic_ncols=True)
        self._bar, self._last = stack.enter_context(bar), time.perf_counter()

    def step(self, step: int, loss: float, gradient_norm: float, tokens: int) -> None:
        before, self._last = self._last, time.perf_counter()
        speed, rate = round(tokens / (self._last - before)), self._job.schedule.rate(step)
        row = {"loss": loss, "gradient_norm": gradient_norm, "learning_rate": rate, "tokens_per_second": speed}
        self._write(self._metrics, "train", step, row)
        self._bar.set_postfix_str(f"loss {loss:.3f}{self._held_out}, {speed:,} tokens/s", refresh=False)
        self._bar.update()

    def evaluation(self, step: int, loss: float) -> None:
        self._write(self._evaluations, "held_out", step, {"loss": loss})
        self._held_out, self._last = f", held out {loss:.3f}", time.perf_counter()

    def _write(self, file: TextIO, group: str, step: int, row: dict[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
        print(json.dumps({"step": step, **finite}), file=file)
        if self._board is not None:
            for key, value in row.items():
                self._board.add_scalar(f"{group}/{key}", value, step)


def _reopened(path: Path, keeps: Callable[[int], bool]) -> TextIO:
    """For adding rows, after the first rows that are whole and whose steps are kept."""
    file, size = path.open("a+", buffering=1, errors="replace"), 0
    file.seek(0)
    for row in file:
        try:
            if not row.endswith("\n") or not keeps(json.loads(row)["step"]):
                break
        except (ValueError, LookupError, TypeError):  # a crash can leave anything at a file's end
            break
        size += len(row)
    file.truncate(size)
    return file


def _plot(out: Path) -> None:
    files = {"training": METRICS_FILE, "held out": EVALUATIONS_FILE}
    curves = {
        name: [(row["step"], row["loss"]) for row in read_rows(out / file) if row["loss"] is not None]
        for name, file in files.items()
    }
    write_plot(out / PLOT_FILE, {name: points for name, points in curves.items() if points})
