"""Random numbers in a tensor-parallel group: equal on whole activations, and different on split ones."""

import ctypes
import zlib

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardwise.mesh import is_capturing
from shardwise.transport.exchange import Exchange

OWN_SEED_TAG = 0x5A7D_0001 << 32
MOST_REMEMBERED = 4096  # far more than the split regions of the forwards that await a backward


class RandomStreams:
    """Switches the default generator between the group's shared stream and a stream of this rank's own.

    Activation checkpointing saves and restores only the default generator, and stops a recomputation at any point.
    So the generator's seed, and no flag of ours, says which stream it is on.
    """

    def __init__(self, group: ProcessGroup, exchange: Exchange, device: torch.device) -> None:
        self._group, self._exchange, self._device = group, exchange, device
        self.has_peers = group.size() > 1 and dist.get_backend(group) != "threaded"  # threads share one generator
        if device.type == "cpu":
            self._generator = torch.default_generator
        else:
            torch.get_device_module(device).init()
            self._generator = torch.get_device_module(device).default_generators[device.index]
        self.own_draws = 0  # the number of split regions that have drawn from this rank's stream
        self._ways_back: dict[int, tuple[Tensor, int]] = {}  # by own seed: the shared state, and the unused own one

    @property
    def _is_needed(self) -> bool:
        """A compiled step captures only calls that draw from the shared stream alone."""
        return self.has_peers and not is_capturing(self._device)

    def align(self, label: str) -> None:
        """Put all ranks on the first rank's shared stream, however they have been seeded."""
        if not self._is_needed:
            return
        self.use_shared()
        state = self._generator.get_state()
        if len(set(self._exchange.share_number(_digest(state), label))) > 1:
            dist.broadcast(state := state.to(self._device), group=self._group, group_src=0)
            self._generator.set_state(state.cpu())

    def align_unless_own(self, label: str) -> None:
        """For the end of a split region, in which uneven parts may have drawn unequally from the shared stream."""
        if self._is_needed and self._generator.initial_seed() not in self._ways_back:
            self.align(label)

    def use_own(self, has_empty_part: bool = False) -> None:
        generator = self._generator
        if not self._is_needed:
            return
        if generator.initial_seed() not in self._ways_back:
            shared = generator.get_state()
            seed = OWN_SEED_TAG | _digest(shared, self._exchange.rank)
            generator.manual_seed(seed)
            self._ways_back.pop(seed, None)
            self._ways_back[seed] = shared, _digest(generator.get_state())
            if len(self._ways_back) > MOST_REMEMBERED:
                del self._ways_back[next(iter(self._ways_back))]
        if has_empty_part:  # the rank with that part would draw nothing, and so not move on with the others
            self._draw()

    def use_shared(self) -> None:
        """The shared stream moves on only if the own one was used, so a model without dropout leaves it as it was."""
        if self._is_needed and (way_back := self._ways_back.get(self._generator.initial_seed())):
            shared, unused = way_back
            was_used = _digest(self._generator.get_state()) != unused
            self._generator.set_state(shared)
            if was_used:
                self.own_draws += 1
                self._draw()

    def _draw(self) -> None:
        torch.rand(1, device=self._device)


def _digest(state: Tensor, salt: int = 0) -> int:
    return zlib.crc32(ctypes.string_at(state.data_ptr(), state.nbytes), salt)  # unseen by dispatch modes
