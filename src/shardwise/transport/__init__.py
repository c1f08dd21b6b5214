"""Moving weights and gradients between ranks: one protocol, and the choice among its four forms."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from shardwise import _torch
from shardwise.channel import NoSharedMemory, open_channel, open_mailbox
from shardwise.errors import ShardwiseError
from shardwise.mesh import job_table
from shardwise.settings import Settings
from shardwise.transport.base import Pending, Route, Transport, Weights, WeightsSpec
from shardwise.transport.collective import CollectiveTransport
from shardwise.transport.exchange import Exchange, SharedExchange, WireExchange
from shardwise.transport.lanes import Lane, SideStream
from shardwise.transport.local import LocalTransport
from shardwise.transport.packing import Packing
from shardwise.transport.shared_memory import SharedMemoryTransport
from shardwise.transport.wires import CustomWire, GlooWire, NcclWire, Wire

__all__ = [
    "Packing",
    "Pending",
    "Route",
    "Transport",
    "Weights",
    "WeightsSpec",
    "custom_transport",
    "exchange_for",
    "is_small",
    "join_small",
    "transport_for",
]

SMALL_BYTES = 1 << 22

logger = logging.getLogger("shardwise")


def transport_for(group: ProcessGroup | None, device: torch.device, settings: Settings) -> Transport:
    """The quickest transport for `group`, or the one that `settings` force. All its ranks must call this."""
    if group is None or group.size() == 1:
        return LocalTransport()
    table, key = job_table(), ("transport", group.group_name, device, settings)
    if key not in table:
        table[key] = _open(group, device, settings)
    return table[key]


def exchange_for(group: ProcessGroup, device: torch.device, settings: Settings) -> Exchange:
    """Collectives on activations, by the same means as `transport_for`. All the group's ranks must call this."""
    table, key = job_table(), ("exchange", group.group_name, device, settings)
    if key not in table:
        if isinstance(transport_for(group, device, settings), SharedMemoryTransport):
            table[key] = SharedExchange(open_mailbox([group], device))
        else:
            table[key] = WireExchange(_wire_for(group, device), open_channel([group], device, settings.channel))
    return table[key]


def is_small(device: torch.device, nbytes: int) -> bool:
    """Whether to use `join_small`. Gloo takes a millisecond at least, but shared memory keeps the room that it used."""
    return device.type == "cpu" and nbytes <= SMALL_BYTES


def join_small(label: str, group: ProcessGroup, part: torch.Tensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    """All ranks' parts, of lengths `sizes`, end to end."""
    return exchange_for(group, part.device, Settings.from_environment()).all_gather(part, dim, sizes, label)


def custom_transport(group: ProcessGroup, device: torch.device, all_gather: Any, reduce_scatter: Any) -> Transport:
    """A transport that calls the user's collectives; None stands for the usual one."""
    return CollectiveTransport(CustomWire(_wire_for(group, device), all_gather, reduce_scatter), Lane())


def _open(group: ProcessGroup, device: torch.device, settings: Settings) -> Transport:
    forced, wire = settings.transport, _wire_for(group, device)
    obstacle = f"the group is {group.size()} {_torch.backend_name(group, device)} ranks on {device.type}"
    if device.type == "cpu" and (forced == "shared_memory" or (not forced and isinstance(wire, GlooWire))):
        try:
            return SharedMemoryTransport(open_mailbox([group], device))
        except NoSharedMemory as reason:
            obstacle = str(reason)
            logger.info("Weights and gradients will travel over gloo, because %s.", reason)
    if forced not in (None, wire.name):
        raise ShardwiseError(f"SHARDWISE_TRANSPORT is {forced}, but {obstacle}. Unset it.")
    lane = SideStream(device) if device.type != "cpu" and isinstance(wire, NcclWire) else Lane()
    return CollectiveTransport(wire, lane, settings.pack_below_bytes)


def _wire_for(group: ProcessGroup, device: torch.device) -> Wire:
    backend = _torch.backend_name(group, device)
    if backend in ("nccl", "fake"):
        return NcclWire(group)
    return GlooWire(group) if backend == "gloo" and device.type == "cpu" else Wire(group)
