"""What the checks against hangs and wrong results cost: one model takes steps with and without them, in turn."""

import argparse
import contextlib
import dataclasses
import statistics
import time
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.measure import WARM_UP_STEPS, prepare_step, start_ranks
from benchmarks.rows import ROWS
from shardwise.engine import borrowing, entries, replaced
from shardwise.engine.tree import Tree
from shardwise.engine.unit import unit_of


@contextlib.contextmanager
def without_checks(model, optimizer):
    """Ranks do not confer inside a call, and nothing looks at gradients, the graph or the use of shards."""
    with (
        mock.patch.object(unit_of(model).options, "static_graph", True),
        mock.patch.object(optimizer, "skipper", None),
        mock.patch.object(entries._here, "histories", set()),
        mock.patch.object(entries.History, "add", lambda *_: None),
        mock.patch.object(borrowing, "_set_class", lambda *_: None),
        mock.patch.object(replaced, "_replaced", {}),
        mock.patch.object(Tree, "unlink_frozen_or_thawed", lambda _: None),
    ):
        yield


def measure_rank(row, pairs):
    step, seconds = prepare_step(row, "shardwise"), ([], [])
    synchronize = torch.cuda.synchronize if row.device == "cuda" else dist.barrier
    for number in range(4 * ((WARM_UP_STEPS + pairs) // 2)):
        is_checked = number % 4 in (0, 3)  # so that each kind follows the other as often as itself
        with contextlib.nullcontext() if is_checked else without_checks(step.model, step.optimizer):
            synchronize()
            start = time.perf_counter()
            step()
            synchronize()
            seconds[is_checked].append(time.perf_counter() - start)
    unchecked, checked = (each[WARM_UP_STEPS:] for each in seconds)
    return statistics.median(unchecked), statistics.median(a / b for a, b in zip(checked, unchecked, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checks", description=__doc__)
    parser.add_argument("rows", nargs="*", default=["cpu", "cpu-small", "cpu-gloo"])
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--across-hosts", action="store_true", help="confer over gloo, as ranks on several hosts do")
    arguments = parser.parse_args()
    for name in arguments.rows:
        row = ROWS[name]
        if arguments.across_hosts:
            row = dataclasses.replace(row, environment={**row.environment, "SHARDWISE_CHANNEL": "gloo"})
        with start_ranks(row) as pool:
            seconds, ratio = pool.run(partial(measure_rank, row, arguments.pairs))[0]
        print(f"{name}: {seconds * 1000:.1f} ms without the checks, and {ratio - 1:+.1%} with them (target: 3%)")
