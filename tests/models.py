"""The small models that the tests train."""

import copy
import threading

import torch
import torch.nn.functional as F
from ranks import DEVICE, mesh_of
from torch import nn

from shardwise import ColwiseParallel, RowwiseParallel, fully_shard, parallelize_module

_generator_lock = threading.Lock()


def build(make, *args, seed=0):
    """The same weights on every rank, even if ranks are threads that share one generator."""
    with _generator_lock:
        torch.manual_seed(seed)
        return make(*args)


def pair(make, *args):
    """A model to shard, and an equal one on the device to keep plain."""
    model = build(make, *args)
    return model, copy.deepcopy(model).to(DEVICE)


def on_device(make, *args):
    """As `pair`, for a model that nothing else will move."""
    model, plain = pair(make, *args)
    return model.to(DEVICE), plain


def shard(*modules, **options):
    for module in modules:
        fully_shard(module, **options)
    return modules[-1]


def split(mlp, mesh):
    return parallelize_module(mlp, mesh, {"in_proj": ColwiseParallel(), "out_proj": RowwiseParallel()})


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def tokens(seed, vocabulary=8):
    return torch.randint(vocabulary, (2, 16), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


class MLP(nn.Module):
    def __init__(self, width, multiple=4):
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(width, multiple * width), nn.Linear(multiple * width, width)

    def forward(self, x):
        return self.out_proj(self.in_proj(x).relu()).relu()


class MLPb(MLP):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("buffer", torch.randn(width))

    def forward(self, x):
        return super().forward(x) + self.buffer

    def reset_parameters(self):
        nn.init.normal_(self.buffer)


def stack(count, width=8, multiple=4):
    return nn.Sequential(*(MLP(width, multiple) for _ in range(count)))


class AttentionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out, self.mlp = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16), MLP(16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4)
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
        attended = (q @ k.mT / 2).masked_fill(future, -torch.inf).softmax(-1) @ v
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(8, 16), nn.Embedding(16, 16)
        self.blocks = nn.ModuleList(AttentionBlock() for _ in range(2))
        self.norm, self.output = nn.LayerNorm(16), nn.Linear(16, 8, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.output(self.norm(x))


def lm_loss(model, step, rank):
    ids = tokens(100 * step + rank)
    return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 20), nn.Linear(20, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.slope = nn.PReLU()

    def forward(self, x):
        return x + self.down(self.slope(self.up(x)))


class Net(nn.Module):
    """`route` lists the blocks to run, and `call` says how. The head's 5 rows split unevenly."""

    def __init__(self, block=Block, count=4):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(block() for _ in range(count))
        self.head = nn.Linear(8, 5)

    def forward(self, x, route=None, call=lambda block, x: block(x)):
        x = self.stem(x)
        for index in range(len(self.blocks)) if route is None else route:
            x = call(self.blocks[index], x)
        return self.head(x)


def split_blocks(net, mesh, **options):
    plan = {"blocks.*.up": ColwiseParallel(**options), "blocks.*.down": RowwiseParallel(heads=options.get("heads"))}
    return parallelize_module(net, mesh, plan)


def on_grid(net):
    grid = mesh_of(dp=2, tp=2)
    return shard(*split_blocks(net, grid["tp"]).blocks, net, mesh=grid["dp"])


def sharded_pair(make=Net, *args, **options):
    """A model with each block and then the root sharded, and its plain twin."""
    model, plain = pair(make, *args)
    return shard(*model.blocks, model, **options), plain


def net_loss(model, step, rank, **arguments):
    return model(random(3, 8, seed=100 * step + rank), **arguments).float().square().mean()
