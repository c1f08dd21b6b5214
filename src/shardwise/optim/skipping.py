"""Skipping, on all ranks, a step in which any rank's gradient is not finite."""

import logging
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _torch
from shardwise.engine.dtensor_rules import raise_flag_on_all_ranks
from shardwise.errors import ShardwiseError
from shardwise.mesh import is_capturing
from shardwise.optim.runs import by_type, joined

logger = logging.getLogger("shardwise")


class Skipper:
    """A GPU decides by itself, and the host hears of it a step later, so that it never has to wait."""

    def __init__(self, most_in_a_row: int) -> None:
        self.most_in_a_row = most_in_a_row
        self.is_polled_outside = False  # by a compiled step, whose replays run no Python
        self._total = self._in_a_row = 0
        self._on_device: Tensor | None = None  # the same two counts
        self._arriving: tuple[Tensor, torch.Event] | None = None

    def check(self, parameters: Sequence[Tensor], local_gradients: Sequence[Tensor], is_fused: bool) -> Tensor:
        """1.0 if the step must be skipped, and otherwise 0.0. It is on the CPU if the host must act on it."""
        can_decide = is_fused and not any(_torch.local_of(parameter).is_cpu for parameter in parameters)
        device = _torch.local_of(parameters[0]).device if can_decide else torch.device("cpu")
        totals = [total.to(device) for total in _totals(local_gradients)] or [torch.zeros((), device=device)]
        flag = (sum(totals[1:], totals[0]) * 0 != 0).float()
        raise_flag_on_all_ranks(flag, parameters)
        if flag.is_cpu:
            self._tell(self._total + int(flag), (self._in_a_row + 1) * int(flag))
            return flag
        if self._on_device is None:
            self._on_device = torch.zeros(2, device=device)
        self._on_device.add_(flag)[1].mul_(flag)
        if not self.is_polled_outside and not is_capturing(device):
            self.poll()
        return flag

    def poll(self) -> None:
        """Read the counts that the last poll sent for, and send for the present ones."""
        if self._on_device is None:
            return
        arrived, counts = self._arriving, self._on_device.to("cpu", non_blocking=True)
        self._arriving = counts, torch.accelerator.current_stream(self._on_device.device).record_event()
        if arrived is not None:
            arrived[1].synchronize()
            total, in_a_row = map(int, arrived[0].tolist())
            self._tell(total, in_a_row)

    def _tell(self, total: int, in_a_row: int) -> None:
        is_new, self._total, self._in_a_row = total > self._total, total, in_a_row
        rank = dist.get_rank() if dist.is_initialized() else 0
        if is_new and in_a_row > self.most_in_a_row:
            raise ShardwiseError(
                f"Rank {rank}: a gradient was not finite in {in_a_row} steps in a row, so the optimizer skipped them "
                "all. Lower the learning rate, compute in a wider type, or look for bad data."
            )
        if is_new:
            logger.warning("Rank %d: a gradient was not finite, so all ranks skipped a step (%d so far).", rank, total)


def _totals(gradients: Sequence[Tensor]) -> Iterator[Tensor]:
    """Numbers that are finite if the gradients are. A sum is quickest on the CPU, and norms on a GPU."""
    for (device, dtype), alike in by_type(joined(gradients)).items():
        wide = torch.float32 if dtype is torch.float16 else None
        found = (
            [each.sum(dtype=wide) for each in alike] if device.type == "cpu" else _torch.foreach_norm(alike, 2, wide)
        )
        yield torch.stack(found).sum()
