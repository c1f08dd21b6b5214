"""The collectives behind `CollectiveTransport`, in the form that suits each backend."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardwise import _torch
from shardwise.channel.watch import job_watch

Wait = Callable[[], object]
P2P_TAG = 0x5A7D  # keeps our messages apart from the user's own sends on the same group


class Rows:
    """A buffer with a row per rank, and views of it that are made once."""

    def __init__(self, flat: Tensor, group: ProcessGroup) -> None:
        self.flat = flat
        self.matrix = flat.view(group.size(), flat.numel() // group.size())
        self.mine = self.matrix[group.rank()]


def wait_all(works: Sequence[Any]) -> Wait:
    return lambda: [work.wait() for work in works if work is not None]


class Wire:
    """For any backend: all-gather, and all-to-all with a local sum."""

    name = "gloo"
    pack_below_bytes = 1 << 18  # smaller tensors are cheaper to copy into one buffer than to send one by one
    pack_below_bytes_for_host = pack_below_bytes  # the same, when the host's time is all that counts
    pack_below_bytes_in_graph = pack_below_bytes

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group

    def all_gather(self, buffers: Sequence[Rows]) -> Wait:
        """Fill in the other ranks' rows."""
        works = [dist.all_gather(list(rows.matrix), rows.mine.clone(), self.group, async_op=True) for rows in buffers]
        return wait_all(works)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[Tensor]) -> Wait:
        """Sum this rank's equal part of each flat input into its output."""
        sent = [tensor.view(self.group.size(), -1) for tensor in inputs]
        received = [torch.empty_like(tensor) for tensor in sent]
        pairs = zip(received, sent, strict=True)
        arrive = wait_all([dist.all_to_all_single(*pair, group=self.group, async_op=True) for pair in pairs])

        def finish() -> None:
            arrive()
            for output, parts in zip(outputs, received, strict=True):
                torch.sum(parts, 0, out=output)

        return finish

    def all_reduce(self, tensor: Tensor) -> Wait:
        return wait_all([dist.all_reduce(tensor, group=self.group, async_op=True)])


class GlooWire(Wire):
    """Sends straight from and into the final memory; gloo's own collectives copy everything once or twice more."""

    def __init__(self, group: ProcessGroup) -> None:
        super().__init__(group)
        self._watch = job_watch()
        self._peers = [(group.rank() + step) % group.size() for step in range(1, group.size())]

    def all_gather(self, buffers: Sequence[Rows]) -> Wait:
        return self._swap([(peer, rows.mine, rows.matrix[peer]) for rows in buffers for peer in self._peers])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[Tensor]) -> Wait:
        parcels, sums = [], []
        for output, tensor in zip(outputs, inputs, strict=True):
            rows = tensor.view(self.group.size(), -1)
            inboxes = [output, *(torch.empty_like(output) for _ in self._peers[1:])]
            parcels += [(peer, rows[peer], inbox) for peer, inbox in zip(self._peers, inboxes, strict=True)]
            sums += [(output, term) for term in (rows[self.group.rank()], *inboxes[1:])]
        arrive = self._swap(parcels)

        def finish() -> None:
            arrive()
            for output, term in sums:
                output.add_(term)

        return finish

    def _swap(self, parcels: list[tuple[int, Tensor, Tensor]]) -> Wait:
        waiting = partial(self._watch.waiting, "exchanging tensors")
        with waiting():
            works = [self.group.recv([inbox], peer, P2P_TAG) for peer, _, inbox in parcels]
            works += [self.group.send([outbox], peer, P2P_TAG) for peer, outbox, _ in parcels]
        return waiting()(wait_all(works))


class NcclWire(Wire):
    """One coalesced call for all buffers. Waiting for it makes the current stream wait, not the host."""

    name = "nccl"
    pack_below_bytes_in_graph = 1 << 23  # a GPU copies this much in the time that a message takes to start
    pack_below_bytes_for_host = 1 << 25  # a GPU copies this much in the time that the host takes to queue a message

    def all_gather(self, buffers: Sequence[Rows]) -> Wait:
        return _torch.all_gather_many(self.group, [rows.flat for rows in buffers], [rows.mine for rows in buffers]).wait

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[Tensor]) -> Wait:
        work = _torch.reduce_scatter_many(self.group, outputs, inputs)
        return lambda: (work.wait(), inputs)  # holds the inputs until NCCL has read them


class CustomWire(Wire):
    """The user's own all-gather or reduce-scatter, with PyTorch's interface, on buffers that it allocates."""

    pack_below_bytes = pack_below_bytes_for_host = pack_below_bytes_in_graph = sys.maxsize

    def __init__(self, default: Wire, all_gather: Any, reduce_scatter: Any) -> None:
        super().__init__(default.group)
        self.name, self._default = default.name, default
        self._all_gather, self._reduce_scatter = all_gather, reduce_scatter

    def all_gather(self, buffers: Sequence[Rows]) -> Wait:
        if self._all_gather is None:
            return self._default.all_gather(buffers)
        (rows,) = buffers
        theirs = Rows(_allocate_like(rows.flat, self._all_gather), self.group)
        work = self._all_gather(theirs.flat, theirs.mine.copy_(rows.mine), self.group, async_op=True)
        return lambda: (wait_all([work])(), rows.flat.copy_(theirs.flat))

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[Tensor]) -> Wait:
        if self._reduce_scatter is None:
            return self._default.reduce_scatter(outputs, inputs)
        (output,), (flat,) = outputs, inputs
        summed, sent = (_allocate_like(tensor, self._reduce_scatter) for tensor in (output, flat))
        work = self._reduce_scatter(summed, sent.copy_(flat), self.group, dist.ReduceOp.SUM, async_op=True)
        return lambda: (wait_all([work])(), output.copy_(summed), sent)


def _allocate_like(tensor: Tensor, comm: Any) -> Tensor:
    return comm.allocate(tensor.shape, dtype=tensor.dtype, device=tensor.device)
