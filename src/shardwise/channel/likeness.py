"""Checking that all ranks built the same model, before a collective would hang or abort on the difference."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardwise import _torch
from shardwise.channel.bootstrap import share_over_groups
from shardwise.channel.segment import Share
from shardwise.errors import ShardwiseError, name_ranks


def check_alike(lines: Sequence[str], share: Share) -> None:
    """Raise on all ranks unless all have the same lines, each of which describes a tensor."""
    digests = dict(share([dist.get_rank(), hashlib.sha256(json.dumps(lines).encode()).hexdigest()]))
    if len(set(digests.values())) == 1:
        return
    one = next(iter(digests))
    other = next(rank for rank, digest in digests.items() if digest != digests[one])
    models = dict(share([dist.get_rank(), lines if dist.get_rank() in (one, other) else None]))
    pairs = zip_longest(models[one], models[other], fillvalue="nothing more")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    unlike = [rank for rank, digest in digests.items() if digest == digests[other]]
    raise ShardwiseError(
        f"Ranks built different models. Where rank {one} has {first}, {name_ranks(unlike)} found {second}. "
        "Build, freeze and shard the model in the same way on every rank."
    )


def check_tensors_alike(
    tensors: Iterable[tuple[str, Tensor]], groups: Sequence[ProcessGroup], device: torch.device
) -> None:
    """As `check_alike`, where there is no channel yet."""
    if groups := [group for group in groups if group.size() > 1 and _torch.backend_name(group, device) != "fake"]:
        lines = [f"'{name}', of shape {tuple(tensor.shape)} and type {tensor.dtype}" for name, tensor in tensors]
        check_alike(lines, lambda value: share_over_groups(value, groups, device))
