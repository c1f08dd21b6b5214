"""Grouping gradients for few kernels. Those that one reduce has left side by side can be taken as one tensor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, groupby, repeat
from operator import attrgetter, countOf, is_not

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.transport.packing import filled_bytes


def with_gradients(parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters that have one, and their gradients."""
    gradients = list(map(attrgetter("grad"), parameters))
    are_there = list(map(is_not, gradients, repeat(None)))
    return list(compress(parameters, are_there)), list(compress(gradients, are_there))


def stretches[Key](keys: Iterable[Key]) -> Iterator[tuple[Key, slice]]:
    """Where equal keys follow each other."""
    end = 0
    for key, equals in groupby(keys):
        yield key, slice(end, end := end + countOf(equals, key))


def joined(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Fewer tensors over the same memory, some with zeros between the gradients."""
    by_storage: dict[int, list[Tensor]] = defaultdict(list)
    for storage, stretch in stretches(_torch.storage_ids(gradients)):
        by_storage[storage] += gradients[stretch]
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
