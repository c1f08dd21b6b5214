"""Keeping shards, gradients and optimizer state in host memory: all of them, or those that the GPU has no room for."""

from weakref import WeakValueDictionary

import torch

from shardwise.mesh import job_table
from shardwise.offload.automatic import Automatic
from shardwise.offload.gpu import gpu_for
from shardwise.offload.measured import local_or_norm
from shardwise.offload.offloading import Row, check_optimizer_fits, placed_beside, update_stages
from shardwise.offload.on_host import OnHost
from shardwise.offload.pinned import any_leases
from shardwise.offload.residence import Residence
from shardwise.policies import AutoOffloadPolicy, CPUOffloadPolicy, OffloadPolicy

__all__ = [
    "Residence",
    "Row",
    "any_leases",
    "check_optimizer_fits",
    "local_or_norm",
    "placed_beside",
    "residence_for",
    "update_stages",
]


def residence_for(policy: OffloadPolicy, device: torch.device) -> Residence:
    """Units with equal policies share one, and so a budget."""
    if not isinstance(policy, AutoOffloadPolicy | CPUOffloadPolicy) or (gpu := gpu_for(device)) is None:
        return Residence(device)
    shared = job_table().setdefault("residences", WeakValueDictionary())
    if (residence := shared.get((policy, device))) is None:
        is_automatic = isinstance(policy, AutoOffloadPolicy)
        residence = Automatic(gpu, policy.budget) if is_automatic else OnHost(gpu, policy.pin_memory)  # type: ignore[union-attr]
        shared[policy, device] = residence
    return residence
