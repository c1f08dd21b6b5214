"""A store for this attempt alone.

When `torchrun` restarts its workers it gives them the same store, where they may find dead ranks' addresses. Its count
of restarts cannot tell attempts apart, since hosts count differently.
"""

import secrets
import time
from typing import Any

import torch.distributed as dist

from shardwise.errors import RankError

NEWEST = "shardwise/newest attempt"


def fresh_rendezvous() -> dict[str, Any]:
    """Arguments for `init_process_group`."""
    store, rank, size = next(dist.rendezvous("env://"))
    deadline, attempt, is_open = time.monotonic() + store.timeout.total_seconds(), None, False
    if rank == 0:
        store.set(NEWEST, f"shardwise/attempt {secrets.token_hex(8)}")
    while time.monotonic() < deadline:
        if (newest := store.get(NEWEST).decode()) != attempt:
            # An earlier attempt has either begun already, or has no rank 0 left to begin it.
            attempt, is_open = newest, not store.check([f"{newest}/begun"])
            store.add(f"{attempt}/present", 1)
        if rank == 0 and store.add(f"{attempt}/present", 0) == size:
            store.set(f"{attempt}/begun", "")
        if is_open and store.check([f"{attempt}/begun"]):
            return {"store": dist.PrefixStore(newest, store), "rank": rank, "world_size": size}
        time.sleep(0.02 + size / 2000)
    raise RankError(f"Rank {rank} has waited in vain for all {size} ranks to start. See the other hosts' output.")
