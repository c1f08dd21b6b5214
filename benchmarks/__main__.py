"""Times shardwise, PyTorch's engines and the floor on the same rows, and prints Markdown tables."""

import argparse
import statistics
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from benchmarks.engines import ENGINES
from benchmarks.measure import measure, soak_rank, start_ranks
from benchmarks.rows import DEFAULT_ROWS, IMPORT_ONLY_TARGET, MEMORY_TARGET, ROWS

LOSS_TOLERANCE = 1e-4


def measure_row(row, engines, repeats):
    """The engines take turns, so that a slow minute of the machine does not fall on one alone."""
    runs = {engine: [] for engine in engines}
    with ExitStack() as stack:
        # CPU memory is read from the process, so each measurement needs new ones.
        shared = stack.enter_context(start_ranks(row)) if row.device == "cuda" else None
        for engine in engines * repeats:
            with ExitStack() as own:
                runs[engine].append(measure(row, engine, shared or own.enter_context(start_ranks(row))))
    return {
        engine: replace(found[0], milliseconds=statistics.median(run.milliseconds for run in found))
        for engine, found in runs.items()
    }


def disagreements(row, results):
    """The floor never trains, and a fake group moves no data, so their losses say nothing."""
    trained = {} if row.fake else {engine: result for engine, result in results.items() if engine != "floor"}
    first = next(iter(trained.values()), None)
    return [
        engine
        for engine, result in trained.items()
        if not all(abs(a - b) <= LOSS_TOLERANCE for a, b in zip(result.losses, first.losses, strict=True))
    ]


def verdicts(row, results):
    def ratio(first, second, field="milliseconds"):
        if first in results and second in results:
            return getattr(results[first], field) / getattr(results[second], field)

    checks = [
        ("speed over FSDP2's", ratio("fsdp2", "shardwise"), row.times_fsdp2, True),
        ("the same, import only", ratio("fsdp2", "import-only"), row.shares_memory and IMPORT_ONLY_TARGET, True),
        ("time over the floor's", ratio("shardwise", "floor"), row.over_floor, False),
        ("memory over FSDP2's", ratio("shardwise", "fsdp2", "peak_bytes"), MEMORY_TARGET, False),
    ]
    for name, value, target, higher_is_better in checks:
        if value and target:
            met = value >= target if higher_is_better else value <= target
            yield f"- {name}: {value:.2f}x (target {target}x, {'met' if met else 'MISSED'})"
        elif value:
            yield f"- {name}: {value:.2f}x"


def report(row, results):
    print(f"\n### {row.title}\n\n| Engine | ms per step | Peak MiB per rank |\n|---|---:|---:|")
    for engine, result in results.items():
        print(f"| {engine} | {result.milliseconds:.1f} | {result.peak_bytes / 2**20:.0f} |")
    wrong = disagreements(row, results)
    agreement = "not compared in a fake group" if row.fake else f"DIFFER for {wrong}" if wrong else "agree"
    print("", *verdicts(row, results), f"- losses: {agreement}", sep="\n", flush=True)
    return not wrong


def soak(row, steps):
    with start_ranks(row) as pool:
        early, late = (statistics.mean(peaks) for peaks in zip(*pool.run(partial(soak_rank, row, steps)), strict=True))
    print(f"{row.title}: peak {early / 2**20:.1f} MiB at step {steps // 10}, {late / 2**20:.1f} MiB at step {steps}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"from {', '.join(ROWS)}; default: those for 2 cores")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--repeats", type=int, default=1, help="turns per engine; the median counts")
    parser.add_argument("--soak", type=int, metavar="STEPS", help="instead, see whether shardwise's memory grows")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown rows {sorted(unknown)}; choose from {', '.join(ROWS)}")
    print(f"torch {torch.__version__}", *([torch.cuda.get_device_name()] if torch.cuda.is_available() else []))
    rows = [ROWS[name] for name in arguments.rows or DEFAULT_ROWS]
    if arguments.soak:
        for row in rows:
            soak(row, arguments.soak)
        return 0
    agreed = [report(row, measure_row(row, arguments.engines, arguments.repeats)) for row in rows]
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
