"""Timing contenders that take turns in the same processes, so that a slow moment falls on all alike."""

import copy
import gc
import statistics
import time
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.survey.models import MODELS, SIZES

LEAST_TURNS, USUAL_TURNS, MOST_TURNS = 3, 5, 40
PATIENCE_SECONDS = 15


@dataclass
class Case:
    """What a feature's contenders are made from, on one rank."""

    name: str
    size_name: str
    device: str
    folder: object = None

    @property
    def size(self):
        return SIZES[self.device, self.size_name]

    @cached_property
    def _original(self):
        torch.manual_seed(0)
        with torch.device(self.device):
            return MODELS[self.name].build(self.size)

    def model(self):
        return copy.deepcopy(self._original)

    def batch(self, number):
        return MODELS[self.name].batch(self.size, torch.Generator(self.device).manual_seed(number))

    def mesh(self, **sizes):
        sizes = sizes or {"dp": dist.get_world_size()}
        if (key := (self.device, *sizes.items())) not in _meshes:
            _meshes[key] = init_device_mesh(self.device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        return _meshes[key]


_meshes = {}


@dataclass
class Contest:
    """Each contender is a function that does the work once, and gives a number to compare or None."""

    ours: dict
    peers: dict
    floor: object = None
    warm_up: int = 2


@dataclass
class Outcome:
    ours: dict = field(default_factory=dict)  # milliseconds, by setting
    peers: dict = field(default_factory=dict)
    floor: float | None = None
    agrees: bool = True


def wait_for_all(device):
    (torch.cuda.synchronize if device == "cuda" else dist.barrier)()


def take_turns(contest, device, seconds):
    everyone = {
        **{("ours", k): v for k, v in contest.ours.items()},
        **{("peers", k): v for k, v in contest.peers.items()},
    }
    first_values = [[work() for _ in range(contest.warm_up)] for work in everyone.values()]
    if contest.floor:
        everyone["floor", ""] = contest.floor
        for _ in range(contest.warm_up):
            contest.floor()
    gc.collect()
    gc.freeze()  # or each contender would pay for collections that walk the others' objects
    times, deadline = {key: [] for key in everyone}, time.perf_counter() + seconds
    for turn in range(1, MOST_TURNS + 1):
        for key, work in everyone.items():
            wait_for_all(device)
            start = time.perf_counter()
            work()
            wait_for_all(device)
            times[key].append(1000 * (time.perf_counter() - start))
        late = time.perf_counter() - deadline
        if turn >= LEAST_TURNS and _on_any_rank(late > (0 if turn >= USUAL_TURNS else PATIENCE_SECONDS), device):
            break
    gc.unfreeze()
    outcome = Outcome(agrees=device == "cuda" or _agree(first_values))  # a fake group moves no data
    for (side, name), found in times.items():
        if side == "floor":
            outcome.floor = statistics.median(found)
        else:
            getattr(outcome, side)[name] = statistics.median(found)
    return outcome


def _on_any_rank(is_so, device):
    if device == "cpu":
        dist.all_reduce(is_so := torch.tensor(int(is_so)))
    return bool(is_so)


def _agree(values):
    """In the first two turns: one to check the forward, and one the update."""
    rows = torch.tensor([[float(value) for value in row[:2] if value is not None] for row in values])
    return torch.allclose(rows, rows[:1], rtol=1e-3, atol=0)
