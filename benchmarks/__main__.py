"""Times shardwise, PyTorch's engines and the floor on the same rows, and prints Markdown tables."""

import argparse
import statistics
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from benchmarks.engines import ENGINES, SPLIT_ENGINES, STEP_ENGINES, engines_for
from benchmarks.measure import WARM_UP_STEPS, measure, soak_rank, start_ranks
from benchmarks.rows import DEFAULT_ROWS, IMPORT_ONLY_TARGET, MEMORY_TARGET, ROWS, STEP_MEMORY_TARGET, WRAPPER_TARGET

LOSS_TOLERANCE = 1e-4


def measure_row(row, engines, repeats):
    """The engines take turns, so that a slow minute of the machine does not fall on one alone."""
    engines = [engine for engine in engines_for(row) if not engines or engine in engines]
    runs = {engine: [] for engine in engines}
    with ExitStack() as stack:
        # CPU memory is read from the process, so each measurement needs new ones.
        shared = stack.enter_context(start_ranks(row)) if row.device == "cuda" else None
        for engine in engines * repeats:
            with ExitStack() as own:
                runs[engine].append(measure(row, engine, shared or own.enter_context(start_ranks(row))))
    return {
        engine: replace(
            found[0],
            milliseconds=statistics.median(run.milliseconds for run in found),
            peak_bytes=statistics.median(run.peak_bytes for run in found),
        )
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

    is_split = row.tensor_parallel > 1
    peer = "pytorch" if is_split else "fsdp2"
    import_target = row.shares_memory and not is_split and IMPORT_ONLY_TARGET
    checks = [
        (f"speed over {peer}'s", ratio(peer, "shardwise"), row.times_pytorch, True),
        ("the same, import only", ratio(peer, "import-only"), import_target, True),
        ("time over the floor's", ratio("shardwise", "floor"), row.over_floor, False),
        (f"memory over {peer}'s", ratio("shardwise", peer, "peak_bytes"), MEMORY_TARGET, False),
        ("wrapper's speed over PyTorch's", ratio("fsdp-wrapper", "wrapper"), row.times_wrapper, True),
        ("wrapper's time over fully_shard's", ratio("wrapper", "shardwise"), WRAPPER_TARGET, False),
        ("wrapper's memory over PyTorch's", ratio("wrapper", "fsdp-wrapper", "peak_bytes"), MEMORY_TARGET, False),
    ]
    if row.compiles:
        checks = [
            ("speed over fsdp2's", ratio("fsdp2", "compile"), row.times_pytorch, True),
            ("speed over its hand-made graph", ratio("fsdp2-graph", "compile"), row.times_graph, True),
            ("speed over its compiled blocks", ratio("fsdp2-blocks", "compile"), None, True),
            ("replicating, speed over DDP's", ratio("ddp", "compile-replicate"), 1, True),
            (
                "memory over our eager step's",
                ratio("compile", "shardwise", "peak_bytes"),
                row.fake and STEP_MEMORY_TARGET,
                False,
            ),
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
    for engine, result in results.items():
        if result.explanation:
            start = (
                f"first step {result.first_step_seconds:.1f} s, first {WARM_UP_STEPS} {result.warm_up_seconds:.1f} s"
            )
            print(f"\n{engine}: {start}. {result.explanation}")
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
    parser.add_argument(
        "--engines",
        nargs="+",
        choices={**ENGINES, **SPLIT_ENGINES, **STEP_ENGINES},
        help="default: all that fit the row",
    )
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
