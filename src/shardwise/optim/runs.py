"""Grouping gradients for few kernels. Those that one reduce has left side by side can be taken as one tensor."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.transport.packing import filled_bytes


def joined(gradients: Iterable[Tensor]) -> list[Tensor]:
    """Fewer tensors over the same memory, some with zeros between the gradients."""
    by_storage: dict[int, list[Tensor]] = defaultdict(list)
    for storage, run in groupby(gradients, _torch.storage_id):
        by_storage[storage] += run
    found = []
    for storage, alike in by_storage.items():
        if storage and len(alike) > 1:
            first, memory = alike[0], alike[0].untyped_storage()
            if sum(map(Tensor.numel, alike)) * first.itemsize == filled_bytes(memory):
                found.append(first.as_strided((memory.nbytes() // first.itemsize,), (1,), 0))
                continue
        found += alike
    return found


def by_type(gradients: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    kinds = defaultdict(list)
    for gradient in gradients:
        kinds[gradient.device, gradient.dtype].append(gradient)
    return kinds
