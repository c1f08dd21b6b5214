"""Layouts other than the default ones: sequence parallelism, the `PrepareModule` styles, the loss, `input_reshard`."""

import itertools
from weakref import ref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import LM, Block, Net, lm_loss, net_loss, on_device, pair, random, shard, split_blocks, tokens
from parity import ONE_REPLICA, assert_same_gradients, backward_both, train_both, whole
from ranks import DEVICE, ONE_MODE, line, mesh_of, on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as theirs
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ColwiseParallel, input_reshard, loss_parallel, parallelize_module


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 10), nn.Linear(8, 10), nn.Linear(10, 8)

    def forward(self, x):
        return self.down((self.gate(x).tanh() * self.up(x)).cumsum(1) / 4)  # mixes tokens, as attention does


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(8), Gated()

    def forward(self, x):
        return x + self.mixer(self.norm(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(11, 8), nn.Sequential(Layer(), Layer())
        self.norm, self.head = nn.RMSNorm(8), nn.Linear(8, 11)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.embedding(ids))))


def sequence_plan(library, prepares):
    columns = library.ColwiseParallel(input_layouts=None if prepares else Shard(1))
    prepare = library.PrepareModuleInput(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),))
    return {
        "embedding": library.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": library.SequenceParallel(use_local_output=not prepares),
        **({"blocks.*.mixer": prepare} if prepares else {}),
        "blocks.*.mixer.gate": columns,
        "blocks.*.mixer.up": columns,
        "blocks.*.mixer.down": library.RowwiseParallel(output_layouts=Shard(1)),
        "norm": library.SequenceParallel(),
        "head": library.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }


def decoder_loss(length):
    def loss(model, step, replica):
        ids = tokens(10 * step + replica, 11)
        with loss_parallel():
            value = F.cross_entropy(model(ids[:, :length]).flatten(0, 1), ids[:, 1 : length + 1].flatten())
        return value.to_local() if isinstance(value, DTensor) else value

    return loss


@pytest.mark.parametrize(("library", "prepares"), [("shardwise", False), ("shardwise", True), ("pytorch", True)])
@pytest.mark.parametrize("length", [8, 5])
@pytest.mark.modes_in_turn
@on_ranks(2, 4)
def test_sequence_parallelism_trains_like_a_plain_model(rank, library, prepares, length):
    model, plain = on_device(Decoder)
    parallelize_module(model, line(), sequence_plan(shardwise if library == "shardwise" else theirs, prepares))
    train_both(model, plain, decoder_loss(length), replica=ONE_REPLICA)


@on_ranks(4, threads=True)
def test_sequence_parallelism_on_a_grid(rank):
    grid, (model, plain) = mesh_of(dp=2, tp=2), pair(Decoder)
    parallelize_module(model, grid["tp"], sequence_plan(shardwise, True))
    train_both(shard(*model.blocks, model, mesh=grid["dp"]), plain, decoder_loss(7), replica=(rank // 2, 2))


@on_ranks(3)
def test_every_change_of_layout_and_its_gradient(rank):
    full, slope, layouts = random(4, 5), random(4, 5, seed=1), (Replicate(), Shard(0), Shard(-1), Partial())

    def part(tensor, layout):
        if layout.is_shard():
            return distribute_tensor(tensor, line(), [layout], src_data_rank=None).to_local()
        return tensor

    for source, target, is_local in itertools.product(layouts, layouts, (True, False)):
        style = shardwise.PrepareModuleOutput(
            output_layouts=source, desired_output_layouts=target, use_local_output=is_local
        )
        given = (part(full, source) * ((rank + 1) / 6 if source.is_partial() else 1)).requires_grad_()
        output = parallelize_module(nn.Identity(), line(), style)(given)
        if is_local:
            output.backward(part(slope, target))
            if target.is_partial():
                dist.all_reduce(output := output.detach().clone())
            assert_close(output, part(full, target))
        else:
            assert output.shape == full.shape and output.placements[0].is_shard() == target.is_shard()
            (output := output.full_tensor()).backward(slope)
            assert_close(output, full)
        assert_close(given.grad, part(slope, source))


class Several(nn.Module):
    def forward(self, x, count, *, bias=None):
        return x * count + bias, count


@pytest.mark.parametrize("library", ["shardwise", "pytorch"])
@on_ranks(2, modes=ONE_MODE)
def test_preparing_keywords_and_several_values(rank, library):
    style = (shardwise if library == "shardwise" else theirs).PrepareModuleInputOutput(
        input_layouts=(Shard(0), None),
        desired_input_layouts=(Shard(1), None),
        input_kwarg_layouts={"bias": Replicate()},
        desired_input_kwarg_layouts={"bias": Shard(1)},
        use_local_input=True,
        output_layouts=(Shard(1), None),
        desired_output_layouts=(Replicate(), None),
    )
    module, x, bias = parallelize_module(Several(), line(), style), random(4, 6), random(4, 6, seed=1)
    assert_close(module(x.chunk(2)[rank], 3, bias=bias), (3 * x + bias, 3))
    with pytest.raises(ValueError, match="1 positional arguments, but 2 layouts"):
        module(x, count=3)


@pytest.mark.parametrize("shape", [(6, 11), (2, 5, 3), (2,)])
@on_ranks(4)
def test_loss_parallel_matches_cross_entropy(rank, shape):
    dim, generator = min(1, len(shape) - 1), torch.Generator().manual_seed(0)
    target = torch.randint(shape[dim], shape[:dim] + shape[dim + 1 :], generator=generator).to(DEVICE)
    for options in [
        {},
        {"reduction": "none", "ignore_index": int(target.flatten()[0])},
        {"reduction": "sum"},
        {"weight": random(shape[dim]).abs()},
        {"label_smoothing": 0.1},
    ]:
        plain = (30 * random(*shape)).requires_grad_()
        logits = distribute_tensor(plain.detach().clone(), line(), [Shard(dim)]).requires_grad_()
        with loss_parallel():
            got, want = (nn.CrossEntropyLoss(**options)(values, target) for values in (logits, plain))
            got.sum().backward()
        want.sum().backward()
        assert_close(got.full_tensor(), want)
        assert_close(whole(logits.grad), plain.grad)


@on_ranks(2, modes=ONE_MODE)
def test_loss_parallel_with_a_rank_of_masked_classes(rank):
    plain, target = random(3, 4), torch.tensor([0, 1, -100], device=DEVICE)
    plain[:, 2:] = -torch.inf
    logits = distribute_tensor(plain.clone(), line(), [Shard(1)]).requires_grad_()
    with loss_parallel():
        for values in (logits, plain.requires_grad_()):
            F.cross_entropy(values, target).backward()
        if DEVICE == "cpu":
            with pytest.raises(IndexError):
                F.cross_entropy(logits, torch.tensor([0, 1, 4]))
    assert_close(whole(logits.grad), plain.grad)


def inputs_that_outlive_forward(model, layers, loss):
    storages = []
    hooks = [
        m.register_forward_pre_hook(lambda _, args: storages.append(ref(args[0].untyped_storage()))) for m in layers
    ]
    value = loss(model, 0, 0)
    alive = [storage() is not None for storage in storages]
    for hook in hooks:
        hook.remove()
    value.backward()
    model.zero_grad()
    return alive


@pytest.mark.parametrize("dim", [0, -1, None])
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.modes_in_turn
@on_ranks(2)
def test_input_reshard_frees_whole_activations(rank, dim, checkpoints):
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model, plain = on_device(Net, Checkpointed if checkpoints else Block, 2)
    split_blocks(model, line())
    for module in model.blocks if checkpoints else [model]:
        assert input_reshard(module, line(), dim) is module
    assert inputs_that_outlive_forward(model, model.blocks, net_loss) == [dim is None] * 2
    train_both(model, plain, replica=ONE_REPLICA)


@on_ranks(2, modes=ONE_MODE)
def test_input_reshard_leaves_split_activations_alone(rank):
    model, plain = on_device(LM)
    plan = {"qkv": ColwiseParallel(output_layouts=Replicate()), "mlp.in_proj": ColwiseParallel()}
    parallelize_module(model, line(), {"blocks.*": {**plan, "mlp.out_proj": shardwise.RowwiseParallel()}})
    backward_both(input_reshard(model, line(), 1), plain, loss=lm_loss, replica=ONE_REPLICA)
    assert_same_gradients(model, plain)
