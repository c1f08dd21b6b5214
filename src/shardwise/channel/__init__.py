"""Small messages between ranks, which never touch the accelerator."""

import logging
import secrets
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from shardwise import _torch
from shardwise.channel.base import MAX_OUTSTANDING, MESSAGE_BYTES, Channel, SoloChannel
from shardwise.channel.bootstrap import share_over_groups
from shardwise.channel.gloo import GlooChannel
from shardwise.channel.mailbox import Mailbox
from shardwise.channel.segment import NoSharedMemory
from shardwise.errors import ShardwiseError
from shardwise.mesh import default_mesh, device_of, job_table
from shardwise.settings import Settings

__all__ = [
    "MAX_OUTSTANDING",
    "MESSAGE_BYTES",
    "Channel",
    "Mailbox",
    "NoSharedMemory",
    "job_channel",
    "open_channel",
    "open_mailbox",
]

logger = logging.getLogger("shardwise")


def open_mailbox(groups: Sequence[ProcessGroup], device: torch.device) -> Mailbox:
    """A mailbox over the ranks that `groups` span. Raises `NoSharedMemory` on all of them or on none."""
    timeout = _torch.group_timeout(groups[0], device)
    return Mailbox(lambda value: share_over_groups(value, groups, device), timeout)


def open_channel(groups: Sequence[ProcessGroup], device: torch.device, forced: str | None) -> Channel:
    """The quickest channel over the ranks that `groups`, the dimensions of one mesh, span."""
    groups = [group for group in groups if group.size() > 1]
    if not groups or _torch.backend_name(groups[0], device) == "fake":
        return SoloChannel(dist.get_rank())
    if forced != "gloo":
        try:
            return open_mailbox(groups, device)
        except NoSharedMemory as reason:
            if forced:
                raise ShardwiseError(f"SHARDWISE_CHANNEL is {forced}, but {reason}. Unset it.") from None
            logger.info("Ranks will agree on their schedule over gloo, because %s.", reason)
    members = share_over_groups([dist.get_rank(), secrets.token_hex(8)], groups, device)
    return GlooChannel([rank for rank, _ in members], members[0][1], _torch.group_timeout(groups[0], device))


def job_channel(purpose: str, mesh: DeviceMesh | None = None) -> Channel:
    """One that serves this purpose alone, over `mesh` or else all ranks. Opened at its first use."""
    table, forced = job_table(), Settings.from_environment().channel
    if (key := ("channel", purpose, mesh, forced)) not in table:
        mesh = default_mesh("cpu" if dist.get_backend() == "gloo" else None) if mesh is None else mesh
        table[key] = open_channel(mesh.get_all_groups(), device_of(mesh), forced)
    return table[key]
