"""The first exchange between ranks, over their process groups, before any channel exists."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardwise.channel.watch import job_watch


def share_over_groups(value: Any, groups: Sequence[ProcessGroup], device: torch.device) -> list[Any]:
    """The JSON value of every rank in the mesh whose dimensions are `groups`, in one order on all ranks."""
    values = [value]
    with job_watch().waiting("setting up a model, an optimizer or a checkpoint"):
        for group in reversed(groups):
            mine = torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8, device=device)
            longest = int(max(_all_gather(torch.tensor([len(mine)], device=device), group)))
            padded = torch.nn.functional.pad(mine, (0, longest - len(mine)), value=ord(" "))
            values = [item for part in _all_gather(padded, group) for item in json.loads(bytes(part.tolist()))]
    return values


def _all_gather(mine: Tensor, group: ProcessGroup) -> list[Tensor]:
    parts = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(parts, mine, group=group)
    return parts
