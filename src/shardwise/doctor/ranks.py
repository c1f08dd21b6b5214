"""Checks that ranks make together: a collective, shared memory and a sharded step."""

import copy
import os
import socket
import threading
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from shardwise.channel import NoSharedMemory, open_mailbox
from shardwise.doctor.findings import Finding, Level, described
from shardwise.engine.sharding import fully_shard
from shardwise.launcher import default_ranks, launch
from shardwise.mesh import default_device_type, default_mesh, device_of, started_by_torchrun

SUMMED_VALUES = 1 << 22
NETWORK_FIX = (
    "Check that every rank started and can reach MASTER_ADDR. Name the network's interface in GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME. On GPUs, NCCL_DEBUG=INFO says more, and NCCL_P2P_DISABLE=1 avoids a faulty link."
)


def check_together(ranks: int | None, device: str | None, timeout: float) -> Iterator[Finding]:
    device = device or default_device_type()
    found: list[Finding] = []

    def run() -> None:
        try:
            count = ranks if started_by_torchrun() else ranks or default_ranks(device)
            found.extend(dict.fromkeys(each for mine in launch(check_rank, count, device=device) for each in mine))
        except Exception as error:
            fix = "" if isinstance(error, ValueError) else NETWORK_FIX  # those name their own
            found.append(Finding(Level.PROBLEM, "ranks", described(error), fix))

    # In a thread that can be left behind, since a stuck collective cannot be interrupted.
    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(timeout)
    if thread.is_alive():
        yield Finding(Level.PROBLEM, "ranks", f"no answer within {timeout:g} s", NETWORK_FIX)
    else:
        yield from found


def check_rank() -> list[Finding]:
    """Ranks that are well give the same findings."""
    device, hosts = device_of(default_mesh()), _gathered(socket.gethostname())
    return [_check_collective(device, len(set(hosts))), _check_shared_memory(device, hosts), _check_step(device)]


def _gathered(value: object) -> list:
    values: list = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _check_collective(device: torch.device, host_count: int) -> Finding:
    size, seconds = dist.get_world_size(), 0.0
    for _ in range(2):  # the first opens the connections
        values, start = (
            torch.full((SUMMED_VALUES,), dist.get_rank() + 1, dtype=torch.int32, device=device),
            time.perf_counter(),
        )
        dist.all_reduce(values)
        is_right = bool((values == size * (size + 1) // 2).all())
        seconds = time.perf_counter() - start
    seconds = max(_gathered(seconds))
    who = f"{size} {device.type} rank{'s' * (size > 1)} on {host_count} host{'s' * (host_count > 1)}"
    if not is_right:
        return Finding(Level.PROBLEM, "collective", f"rank {dist.get_rank()} of {who} got a wrong sum", NETWORK_FIX)
    return Finding(Level.OK, "collective", f"{who} summed {values.nbytes >> 20} MiB in {seconds * 1000:.1f} ms")


def _check_shared_memory(device: torch.device, hosts: list[str]) -> Finding:
    if len(set(hosts)) > 1 or len(hosts) == 1:
        return Finding(
            Level.OK, "shared memory", "not needed by " + ("one rank" if len(hosts) == 1 else "several hosts")
        )
    try:
        open_mailbox(default_mesh().get_all_groups(), device).share(os.getpid())
    except NoSharedMemory as reason:
        fix = "Run the ranks on Linux, as one user and in one container."
        return Finding(Level.NOTE, "shared memory", f"the slower gloo will be used, because {reason}", fix)
    return Finding(Level.OK, "shared memory", "the ranks share it")


def _check_step(device: torch.device) -> Finding:
    torch.manual_seed(0)
    plain = nn.Linear(8, 5, dtype=torch.float64).to(device)
    batches = torch.randn(dist.get_world_size(), 4, 8, dtype=torch.float64).to(device)
    sharded = fully_shard(copy.deepcopy(plain))
    plain(batches).square().mean().backward()
    sharded(batches[dist.get_rank()]).square().mean().backward()
    if torch.allclose(sharded.weight.grad.full_tensor(), plain.weight.grad):  # type: ignore[union-attr, arg-type]
        return Finding(Level.OK, "sharded step", "its gradients are those of a plain model")
    fix = "Do not train on these ranks. Report it, with this output."
    return Finding(Level.PROBLEM, "sharded step", f"rank {dist.get_rank()} got wrong gradients", fix)
