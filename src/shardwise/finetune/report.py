"""What a run shows and records as it goes."""

import itertools
import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from shardwise.finetune.job import Job
from shardwise.finetune.request import METRICS_FILE

Record = Callable[[int, float, float], None]  # step, loss, gradient norm


@contextmanager
def reporting(job: Job, parameter_count: int, steps_done: int) -> Iterator[Record]:
    """A progress bar and the metrics file, for one rank to keep."""
    batches = job.batches
    split = f" in tensor-parallel groups of {job.tensor_parallel}" if job.tensor_parallel > 1 else ""
    print(
        f"Training {job.source.name or 'a new model'} ({parameter_count / 1e6:,.1f}M parameters) on "
        f"{batches.token_count:,} tokens: {job.steps} steps of {batches.size} x {batches.length}, "
        f"{job.ranks} {job.device} rank{'s' * (job.ranks > 1)}{split}, "
        f"{str(job.compute_dtype).removeprefix('torch.')}",
        flush=True,
    )
    if steps_done:
        print(f"Resuming after step {steps_done}", flush=True)
    with (
        (job.out / METRICS_FILE).open("a+", buffering=1) as metrics,
        tqdm(total=job.steps, initial=steps_done, unit="step", mininterval=0.5, dynamic_ncols=True) as bar,
    ):
        metrics.seek(0)
        rows = itertools.islice(metrics, steps_done)  # later steps run again
        metrics.truncate(sum(len(row) for row in rows if row.endswith("\n")))
        last = time.perf_counter()

        def record(step: int, loss: float, gradient_norm: float) -> None:
            nonlocal last
            before, last = last, time.perf_counter()
            speed = round(batches.size * batches.length / (last - before))
            row = {"step": step, "loss": loss, "gradient_norm": gradient_norm, "tokens_per_second": speed}
            print(
                json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}), file=metrics
            )
            bar.set_postfix_str(f"loss {loss:.3f}, {speed:,} tokens/s", refresh=False)
            bar.update()

        yield record
