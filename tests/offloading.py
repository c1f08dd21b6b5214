"""A model to offload, its budgets, and a stand-in for the GPU where there is none."""

import contextlib
import gc
import weakref

import numpy as np
import torch
import torch.distributed as dist
from models import random
from ranks import DEVICE
from torch import nn

from shardwise import AutoOffloadPolicy
from shardwise.mesh import job_table
from shardwise.offload.gpu import Gpu, Usage
from shardwise.transport.lanes import Lane

WIDTH, DEPTH = (128, 24) if DEVICE == "cuda" else (16, 16)
BLOCK_BYTES = 8 * WIDTH * WIDTH * 8
ROWS = WIDTH // 8  # activations then take about a sixth of what the weights do


class WideBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) / 4


class Deep(nn.Module):
    """In float64, so that Adam does not blow rounding up to the tolerance."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(WideBlock() for _ in range(DEPTH)), nn.Linear(WIDTH, 5)
        self.double()

    def forward(self, x, call=lambda block, x: block(x)):
        for block in self.blocks:
            x = call(block, x)
        return self.head(x)


def batch(step, rank, rows=ROWS):
    return random(rows, WIDTH, seed=100 * step + rank).double()


class SimulatedGpu(Gpu):
    """Its memory is what the offload keeps on it, and what autograd saves."""

    def __init__(self):
        self.device, self.inward, self.outward = torch.device("cpu"), Lane(), Lane()
        self._saved = self._ever = self._last = self.peak = 0

    def usage(self):
        stores = [each.store for each in job_table().get("residences", {}).values() if each.moves_shards]
        current = self._saved + sum(store.on_gpu for store in stores)
        self.peak, self._ever = max(self.peak, current), self._ever + max(current - self._last, 0)
        self._last = current
        return Usage(current, self.peak, self._ever)

    def capacity(self):
        return 1 << 40

    def view_of(self, lease):
        return torch.from_numpy(np.asarray(lease))

    def synchronize(self, *_):
        pass

    lock = unlock = synchronize

    def pack(self, tensor):
        is_weight = {*tensor.shape} in ({WIDTH, 4 * WIDTH}, {WIDTH, 2 * WIDTH})
        self._saved += (size := 0 if is_weight else tensor.nbytes)
        holder = lambda: tensor  # noqa: E731
        tensor = tensor.detach()
        weakref.finalize(holder, self._unsave, size)
        self.usage()
        return holder

    def _unsave(self, size):
        self._saved -= size
        self._last -= size


@contextlib.contextmanager
def some_gpu():
    """Gives a function that says the peak since it was last called."""
    gc.collect()
    if DEVICE == "cuda":

        def peak():
            found = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            return found

        yield peak
        return
    gpu = job_table()["gpu", torch.device("cpu")] = SimulatedGpu()

    def simulated_peak():
        found, gpu.peak = gpu.peak, 0
        return found

    try:
        with torch.autograd.graph.saved_tensors_hooks(gpu.pack, lambda holder: holder()):
            yield simulated_peak
    finally:
        del job_table()["gpu", torch.device("cpu")]


def policy_for(copies):
    """Room for the step itself, and for this many copies of a rank's weights. Training with Adam takes four."""
    in_use = 0
    if DEVICE == "cuda":
        WideBlock().cuda().double()(batch(0, 0)).sum().backward()  # cuBLAS takes its workspaces
        in_use = torch.cuda.memory_allocated() + 5 * BLOCK_BYTES  # gathered weights, which the simulation leaves out
    return AutoOffloadPolicy(in_use + int(BLOCK_BYTES * (7 + copies * DEPTH / dist.get_world_size())))
