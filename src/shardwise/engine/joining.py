"""`join`: ranks with different numbers of batches."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from shardwise.channel import job_channel
from shardwise.containers import find_tensors, map_tensors
from shardwise.errors import ShardwiseError, name_ranks
from shardwise.mesh import default_mesh, device_of, job_table

_NONE_YET: Any = object()


@dataclass
class Turn:
    """What this rank's present batch counts for."""

    is_uneven: bool = False  # some rank has run out
    is_repeat: bool = False  # this one has, so its gradients are dropped
    weight: float = 1.0  # of the mean over all ranks


def job_turn() -> Turn:
    return job_table().setdefault("turn", Turn())


class join[Batch]:
    """Loop until the last rank has run out of batches: `with join(loader) as batches: for batch in batches: ...`

    A rank that has run out still owns shards, which must be clipped, scheduled and stepped with the others'. So it
    runs the whole loop on its last batch again, and those gradients are dropped.

    Args:
        batches: This rank's own.
        divide_by_initial_world_size: If false, gradients are the mean over the ranks that still have batches.
        throw_on_early_termination: Raise on all ranks as soon as one runs out before another.
    """

    def __init__(
        self,
        batches: Iterable[Batch],
        *,
        divide_by_initial_world_size: bool = True,
        throw_on_early_termination: bool = False,
    ) -> None:
        if isinstance(batches[0] if isinstance(batches, list) and batches else batches, nn.Module):
            raise TypeError("join takes the batches, not the model: with join(loader) as batches: for batch in batches")
        self._batches, self._divides_by_all, self._throws = (
            batches,
            divide_by_initial_world_size,
            throw_on_early_termination,
        )
        self._mesh, self._turn = default_mesh(), job_turn()

    @property
    def is_repeat(self) -> bool:
        """Whether the present batch only keeps this rank in step, and should be left out of metrics."""
        return self._turn.is_repeat

    def __enter__(self) -> "join[Batch]":
        return self

    def __exit__(self, *_: object) -> None:
        vars(self._turn).update(vars(Turn()))

    def __iter__(self) -> Iterator[Batch]:
        channel, own, batch = job_channel("join"), iter(self._batches), _NONE_YET
        with self:
            while True:
                is_repeat = True
                with contextlib.suppress(StopIteration):
                    batch, is_repeat = next(own), False
                states = channel.share_byte(is_repeat + (batch is _NONE_YET), "waiting for the next batch")
                if all(states):
                    return
                if self._throws and any(states):
                    ended = name_ranks(rank for rank, state in zip(channel.ranks, states, strict=True) if state)
                    raise ShardwiseError(f"{ended.capitalize()} ran out of batches before the others.")
                if 2 in states:
                    lent = self._lend(batch, channel.ranks[states.index(0)])
                    batch = lent if batch is _NONE_YET else batch
                self._turn.is_uneven, self._turn.is_repeat = any(states), is_repeat
                self._turn.weight = 1.0 if self._divides_by_all else len(states) / states.count(0)
                yield batch

    def _lend(self, batch: Batch, lender: int) -> Batch:
        """For a rank that never had a batch."""
        device, box = device_of(self._mesh), [None]
        if dist.get_rank() == lender:
            is_on_device = any(not tensor.is_cpu for tensor in find_tensors(batch))
            box = [(map_tensors(lambda tensor: tensor.cpu(), batch), is_on_device)]  # type: ignore[list-item]
        dist.broadcast_object_list(box, lender, device=device)
        lent, is_on_device = box[0]  # type: ignore[misc]
        return map_tensors(lambda tensor: tensor.to(device), lent) if is_on_device else lent  # type: ignore[has-type]
