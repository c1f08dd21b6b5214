"""Runs a test's body on every rank. Rank processes are reused from test to test."""

import functools
import inspect
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from forks import quick_starts
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import _redistribute

from shardwise.launcher import RankPool
from shardwise.mesh import job_table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# The small threshold sends some of the tiny test parameters by each of a collective transport's two routes.
COLLECTIVE = {"SHARDWISE_PACK_BELOW_BYTES": "512"}
MODES = {
    "shared_memory": {"SHARDWISE_TRANSPORT": "shared_memory"},
    "gloo": {"SHARDWISE_TRANSPORT": "gloo", "SHARDWISE_CHANNEL": "gloo", **COLLECTIVE},
    "nccl": {"SHARDWISE_TRANSPORT": "nccl", **COLLECTIVE},
    "nccl_across_hosts": {"SHARDWISE_TRANSPORT": "nccl", "SHARDWISE_CHANNEL": "gloo"},
}
USUAL_MODES = ["shared_memory", "gloo"] if DEVICE == "cpu" else ["nccl", "nccl_across_hosts"]
ONE_MODE = USUAL_MODES[:1]
COLLECTIVE_MODES = ["gloo"] if DEVICE == "cpu" else USUAL_MODES

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="tests a CPU path")

_pools = {}


def rank_environment(rank):
    """NCCL lets ranks share a GPU if each believes that it is on its own host."""
    return {"OMP_NUM_THREADS": "1", "NCCL_HOSTID": f"host-{rank}", "NCCL_IB_DISABLE": "1"}


def pool_of(size):
    if size not in _pools or not _pools[size].is_open:
        with quick_starts():
            _pools[size] = RankPool(size, DEVICE, rank_environment)
    return _pools[size]


def close_pools():
    while _pools:
        _pools.popitem()[1].close(kill=True)


def run_on_ranks(size, mode, body):
    if mode == "threads":
        return _run_on_threads(size, body)

    def task():
        with mock.patch.dict(os.environ, MODES[mode]):
            return body()

    return pool_of(size).run(task)


def on_ranks(*sizes, threads=False, modes=USUAL_MODES):
    """The test takes `rank` first, and runs for each size and mode."""

    def decorate(body):
        @functools.wraps(body)
        def test(size, mode, **arguments):
            run_on_ranks(size, mode, lambda: body(dist.get_rank(), **arguments))

        extra = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("size", "mode")]
        test.__signature__ = inspect.Signature([*extra, *list(inspect.signature(body).parameters.values())[1:]])
        cases = [(size, mode) for size in sizes for mode in [*modes, *["threads"] * threads]]
        return pytest.mark.parametrize(("size", "mode"), cases)(test)

    return decorate


def mesh_of(device=DEVICE, **sizes):
    """A named mesh, made once per rank, since new groups are slow to start."""
    table, key = job_table(), ("test mesh", device, *sizes.items())
    if key not in table:
        table[key] = init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return table[key]


def line():
    """All ranks as one tensor-parallel group."""
    return mesh_of(tp=dist.get_world_size())


def _run_on_threads(size, body):
    from torch.testing._internal.distributed import multi_threaded_pg as threaded

    with FakeTensorMode():  # in a CUDA build with no GPU, the first thread to do this must outlive all others
        pass
    # PyTorch tells threads' meshes apart by thread id, and an id may have been another rank's in an earlier test.
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
    store, results, errors = dist.HashStore(), [None] * size, []

    def run(rank):
        try:
            dist.init_process_group("threaded", rank=rank, world_size=size, store=store)
            results[rank] = body()
        except BaseException as error:
            errors.append(error)
            threaded.ProcessLocalGroup.exception_handle(error)

    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    threaded._install_threaded_pg()
    try:
        workers = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
        for worker in workers:
            worker.start()
        while not errors and any(worker.is_alive() for worker in workers):
            next((worker for worker in workers if worker.is_alive()), workers[0]).join(0.05)
    finally:
        threaded._uninstall_threaded_pg()
        threaded.ProcessLocalGroup.reset()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)
    if errors:
        raise errors[0]
    return results
