"""Starting ranks on this machine."""

import atexit
import inspect
import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from shardwise.launcher.pool import RankPool
from shardwise.mesh import default_device_type, end_process_group, start_process_group, started_by_torchrun

__all__ = ["RankPool", "check_ranks", "default_ranks", "launch"]

MAX_LOCAL_RANKS = 256


def launch[Result](fn: Callable[..., Result], ranks: int | None = None, *, device: str | None = None) -> list[Result]:
    """Run `fn` on `ranks` new processes that form a process group, and return their results in rank order.

    `fn` takes no argument, or the rank; bind others with `functools.partial`. It may be a lambda or come from a
    notebook. If a rank raises, the others are stopped and the first error is raised here, with that rank's traceback.

    Under `torchrun` the ranks already exist, so each runs `fn` itself and gets all the results.

    Args:
        fn: What each rank runs.
        ranks: By default one per GPU, or one on the CPU.
        device: "cuda" or "cpu"; by default "cuda" if there is a GPU.
    """
    device = device or default_device_type()
    task = (lambda: fn(dist.get_rank())) if _takes_rank(fn) else fn
    if started_by_torchrun():
        return _run_in_this_rank(task, ranks, device)
    ranks = max(torch.cuda.device_count() * (device == "cuda"), 1) if ranks is None else ranks
    check_ranks(ranks, device)
    with RankPool(ranks, device) as pool:
        return pool.run(task)


def default_ranks(device: str) -> int:
    """For the commands, which shard even on the CPU."""
    return max(torch.cuda.device_count(), 1) if device == "cuda" else min(os.cpu_count() or 1, 2)


def check_ranks(ranks: int, device: str) -> None:
    """Raise `ValueError` unless this machine can run that many."""
    if device not in ("cpu", "cuda"):
        raise ValueError(f'The device must be "cpu" or "cuda", not {device!r}.')
    if not 1 <= ranks <= MAX_LOCAL_RANKS:
        raise ValueError(f"The number of ranks must be from 1 to {MAX_LOCAL_RANKS}, not {ranks}.")
    if device == "cuda" and ranks > (gpus := torch.cuda.device_count()):
        raise ValueError(
            f"{ranks} ranks need {ranks} GPUs, but this machine has {gpus}. Ask for fewer ranks, or for the CPU."
        )


def _takes_rank(fn: Callable[..., object]) -> bool:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False


def _run_in_this_rank[Result](task: Callable[[], Result], ranks: int | None, device: str) -> list[Result]:
    starts_group = not dist.is_initialized()
    if starts_group:
        start_process_group(device)
    if ranks not in (None, dist.get_world_size()):
        raise ValueError(f"{ranks} ranks were asked for, but torchrun started {dist.get_world_size()}. Drop one.")
    results: list = [None] * dist.get_world_size()
    dist.all_gather_object(results, task())
    if starts_group:
        atexit.register(end_process_group)
    return results
