"""Times one round of the ranks' agreement with real ranks, which a fake process group hides."""

import argparse
import time

import torch
import torch.distributed as dist

from shardwise import launch
from shardwise.channel import open_channel
from shardwise.engine.agreement import Agreement, Gather, Op
from shardwise.settings import CHANNELS

ROUNDS = 2000


class DoNothing:
    def gather(self, bucket, from_nearby):
        pass


def microseconds_per_round(kind):
    agreement = Agreement(open_channel([dist.group.WORLD], torch.device("cpu"), kind), DoNothing())
    agreement.vote(Op.FORWARD, 0, 0)
    start = time.perf_counter()
    for _ in range(ROUNDS):
        agreement.propose([Gather(1)], [])
        agreement.settle(agreement.posted)
    return (time.perf_counter() - start) / ROUNDS * 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exchange", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    ranks = parser.parse_args().ranks
    results = launch(lambda: [microseconds_per_round(kind) for kind in CHANNELS], ranks, device="cpu")
    for kind, times in zip(CHANNELS, zip(*results, strict=True), strict=True):
        print(f"{ranks} ranks, {kind}: {max(times):.0f} microseconds per round")
