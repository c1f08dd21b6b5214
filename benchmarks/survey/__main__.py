"""Prints the survey's table: every feature, on models that it was not tuned for."""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.survey.features import FEATURES, measure_rank
from benchmarks.survey.models import MODELS
from shardwise.launcher import RankPool

TIMES_AS_FAST, OVERHEAD_LOST = 2, 0.75
HEADER = (
    "| Feature | Model | Floor | shardwise | PyTorch | Its best | Times as fast | Overhead lost | Target |\n"
    "|---|---|---:|---:|---:|---|---:|---:|---|"
)


def line_for(feature, model, size, outcome):
    ours, (best, peer) = min(outcome.ours.values()), min(outcome.peers.items(), key=lambda item: item[1])
    floor, ratio = outcome.floor, peer / ours
    lost = (peer - ours) / (peer - floor) if floor is not None and peer > floor else None
    is_met = ratio >= TIMES_AS_FAST or (
        ratio >= 1 and ((lost is None and floor is not None) or (lost or 0) >= OVERHEAD_LOST)
    )
    verdict = "RESULTS DIFFER" if not outcome.agrees else "met" if is_met else "short" if ratio >= 1 else "slower"
    times = ("" if time is None else f"{time:,.{int(time < 100)}f}" for time in (floor, ours, peer))
    shown_lost = "" if lost is None else "all" if lost >= 1 else "none" if lost <= 0 else f"{lost:.0%}"
    return f"| {feature} | {model}, {size} | {' | '.join(times)} | {best} | {ratio:.2f} | {shown_lost} | {verdict} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=f"from {', '.join(FEATURES)}; default: all")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="default: each feature's own")
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=3, help="to spend on a row, if five turns take less")
    parser.add_argument("--all-settings", action="store_true", help="also print each contender's time")
    arguments = parser.parse_args()
    if unknown := set(arguments.features) - set(FEATURES):
        parser.error(f"unknown features {sorted(unknown)}; choose from {', '.join(FEATURES)}")
    device, pools, is_sound = arguments.device, {}, True
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}\n\n{HEADER}")
    for name in arguments.features or FEATURES:
        if device not in (feature := FEATURES[name]).devices:
            continue
        for model, size in itertools.product(arguments.models or feature.models, arguments.sizes):
            if (ranks := 1 if device == "cuda" else feature.ranks) not in pools or not pools[ranks].is_open:
                pools[ranks] = RankPool(ranks, device)
            try:
                with tempfile.TemporaryDirectory() as folder:
                    task = partial(measure_rank, name, model, size, device, Path(folder), arguments.seconds)
                    outcome = pools[ranks].run(task)[0]
            except Exception as error:
                print(f"| {name} | {model}, {size} | failed: {error!r:.200} |", flush=True)
                is_sound = False
                continue
            is_sound &= outcome.agrees
            print(line_for(name, model, size, outcome), flush=True)
            if arguments.all_settings:
                print("   ", *(f"{key}: {ms:.1f};" for key, ms in (outcome.ours | outcome.peers).items()), flush=True)
    for pool in pools.values():
        pool.close(kill=True)
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
