"""`parallelize_module` with column- and row-parallel layers."""

import copy
import io
import logging
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import (
    LM,
    Block,
    Net,
    Scaled,
    build,
    lm_loss,
    net_loss,
    on_device,
    pair,
    random,
    shard,
    split_blocks,
    tokens,
)
from parity import ONE_REPLICA, assert_same_gradients, assert_same_weights, backward_both, train_both, whole
from ranks import DEVICE, ONE_MODE, line, mesh_of, on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor import parallel as theirs
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ColwiseParallel, RowwiseParallel, ShardwiseError, parallelize_module
from shardwise.tensor_parallel.group import group_for


class Narrow(Block):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(8, hidden), nn.Linear(hidden, 8)


@pytest.mark.parametrize("hidden", [20, 13, 5, 1])
@pytest.mark.modes_in_turn
@on_ranks(1, 2, 4, threads=True)
def test_any_width_trains_like_a_plain_model(rank, hidden):
    model, plain = on_device(Net, lambda: Narrow(hidden), 2)
    train_both(split_blocks(model, line()), plain, replica=ONE_REPLICA)
    up, down = model.blocks[0].up, model.blocks[0].down
    assert [p.placements for p in (up.weight, up.bias, down.weight, down.bias)] == [
        (Shard(0),),
        (Shard(0),),
        (Shard(1),),
        (Replicate(),),
    ]
    assert type(up) is nn.Linear and not isinstance(model.stem.weight, DTensor)


@pytest.mark.parametrize("hidden", [20, 13])
@on_ranks(4)
def test_a_grid_trains_with_mixed_meshes(rank, hidden):
    grid, (model, plain) = mesh_of(dp=2, tp=2), pair(Net, lambda: Narrow(hidden), 2)
    shard(*split_blocks(model, grid["tp"]).blocks, model, mesh=grid["dp"])
    optimizers = shardwise.optim.AdamW(model.parameters()), torch.optim.AdamW(plain.parameters())
    for step in range(3):
        backward_both(model, plain, step, replica=(rank // 2, 2))
        norm = shardwise.clip_grad_norm_(model.parameters(), 0.05)
        assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.05))
        assert_same_gradients(model, plain)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"foreach": True, "amsgrad": True}),
        ("AdamW", {"fused": True}),
        ("SGD", {"foreach": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "lr": 0.1}),
        ("RMSprop", {"foreach": True, "centered": True, "eps": 0.1}),
    ],
)
@on_ranks(4, modes=ONE_MODE)
def test_stock_optimizers_take_split_and_unsplit_parameters_together(rank, name, options):
    model, plain = on_device(Net, lambda: Narrow(5), 2)

    def make_optimizer(net):
        return getattr(torch.optim, name)(net.parameters(), **options)

    train_both(split_blocks(model, line()), plain, make_optimizer=make_optimizer, replica=ONE_REPLICA)


@on_ranks(8, modes=[], threads=True)
def test_rows_that_neither_mesh_dimension_divides(rank):
    grid, (model, plain) = mesh_of(dp=4, tp=2), pair(Net, lambda: Narrow(9), 1)
    shard(split_blocks(model, grid["tp"]), mesh=grid["dp"])
    assert_same_weights(model, plain)
    shardwise.checkpoint.set_model_state_dict(model, plain.state_dict())
    train_both(model, plain, steps=1, replica=(rank // 2, 4))


class Attention(nn.Module):
    """Heads of width 2, with three query heads to each key/value head."""

    head_dim = 2

    def __init__(self, groups, fused):
        super().__init__()
        self.widths, self.out = (6 * groups, 2 * groups, 2 * groups), nn.Linear(6 * groups, 8)
        if fused:
            self.qkv = nn.Linear(8, sum(self.widths))
        else:
            self.q, self.k, self.v = (nn.Linear(8, width) for width in self.widths)

    def forward(self, x):
        if hasattr(self, "qkv"):
            fifth = (fused := self.qkv(x)).size(-1) // 5
            parts = fused.split([3 * fifth, fifth, fifth], -1)
        else:
            parts = self.q(x), self.k(x), self.v(x)
        q, k, v = (part.view(len(x), -1, 2).transpose(0, 1) for part in parts)
        k, v = k.repeat_interleave(3, 0), v.repeat_interleave(3, 0)
        return x + self.out(((q @ k.mT).softmax(-1) @ v).transpose(0, 1).flatten(1))


@pytest.mark.parametrize("groups", [4, 3, 1])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.modes_in_turn
@on_ranks(2, 4)
def test_heads_stay_whole(rank, groups, fused):
    model, plain = on_device(Net, lambda: Attention(groups, fused), 2)
    columns = {"qkv": ColwiseParallel(fused=model.blocks[0].widths)} if fused else {"[qkv]": ColwiseParallel()}
    parallelize_module(model, line(), {"blocks.*": {**columns, "out": RowwiseParallel()}})
    train_both(model, plain, replica=ONE_REPLICA)


class FusedAttention(nn.Module):
    """Says nothing about its heads, of which there are three."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 18), nn.Linear(6, 8)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (-1, 2)).transpose(0, 1) for part in self.up(x).chunk(3, -1))
        return x + self.down(((q @ k.mT).softmax(-1) @ v).transpose(0, 1).flatten(1))


@on_ranks(4, threads=True)
def test_a_fused_weight_with_stated_heads_on_a_grid(rank):
    grid, (model, plain) = mesh_of(dp=2, tp=2), pair(Net, FusedAttention, 2)
    shard(*split_blocks(model, grid["tp"], fused=3, heads=3).blocks, model, mesh=grid["dp"])
    train_both(model, plain, replica=(rank // 2, 2))


@on_ranks(2)
def test_layers_that_share_an_input_reduce_its_gradient_once(rank):
    model, plain = on_device(Net, lambda: Attention(2, False), 3)
    parallelize_module(model, line(), {"blocks.*.[qkv]": ColwiseParallel(), "blocks.*.out": RowwiseParallel()})
    exchange = group_for(line()).exchange
    with mock.patch.object(exchange, "all_reduce", wraps=exchange.all_reduce) as spy:
        backward_both(model, plain, replica=ONE_REPLICA)
    assert Counter(call.args[1][-2] for call in spy.call_args_list) == {"t": 3, "q": 3}
    assert_same_gradients(model, plain)


class ChangesItsInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(8, 6), nn.Linear(8, 6), nn.Linear(6, 8)
        self.up.requires_grad_(False)

    def forward(self, x):
        first = self.up(x := x.clone())
        return self.down(first * self.gate(x.mul_(2))).relu_()


@on_ranks(2, modes=ONE_MODE)
def test_frozen_layers_and_changes_in_place(rank):
    model, plain = on_device(Net, ChangesItsInput, 2)
    plan = {"up": ColwiseParallel(), "gate": ColwiseParallel(), "down": RowwiseParallel()}
    train_both(parallelize_module(model, line(), {"blocks.*": plan}), plain, replica=ONE_REPLICA)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(model(random(7, 8)), plain(random(7, 8)))


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@pytest.mark.parametrize("rows", [11, 2])
@pytest.mark.modes_in_turn
@on_ranks(4)
def test_embeddings(rank, style, rows):
    model, plain = on_device(lambda: nn.Embedding(rows, 6, padding_idx=1))
    parallelize_module(model, line(), style(output_layouts=Replicate()))
    train_both(model, plain, lambda net, step, _: (net(tokens(step, rows)) + 1).square().mean(), replica=ONE_REPLICA)
    for unknown in (rows, -1) if DEVICE == "cpu" else ():  # on a GPU, this would end the process
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            model(torch.tensor([0, unknown]))


@pytest.mark.parametrize("named", [["output"], ["embedding"], ["embedding", "output"]])
@on_ranks(2, modes=ONE_MODE)
def test_tied_weights_stay_tied(rank, named):
    model, plain = on_device(LM)
    plan = {"embedding": RowwiseParallel(), "output": ColwiseParallel(output_layouts=Replicate())}
    for name in named:
        parallelize_module(model, line(), {name: plan[name]})
    assert model.output.weight is model.embedding.weight and isinstance(model.output.weight, DTensor)
    train_both(model, plain, lm_loss, replica=ONE_REPLICA)


@on_ranks(2, modes=ONE_MODE)
def test_ties_that_cannot_last_are_refused(rank):
    with pytest.raises(ValueError, match="tied to it is already placed"):
        parallelize_module(build(LM), line(), {"embedding": ColwiseParallel(), "output": ColwiseParallel()})
    model = build(LM).to(DEVICE)
    parallelize_module(model.output, line(), ColwiseParallel(output_layouts=Replicate()))
    with pytest.raises(ShardwiseError, match="still uses the unsplit weight"):
        lm_loss(model, 0, 0).backward()


class Squashing(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class OwnForwards(Block):
    def __init__(self):
        super().__init__()
        self.up, self.down = Squashing(8, 13), Squashing(13, 8)


@on_ranks(2)
def test_subclasses_keep_their_own_forward(rank):
    model, plain = on_device(Net, OwnForwards, 2)
    train_both(split_blocks(model, line()), plain, replica=ONE_REPLICA)


class Replicating(shardwise.ParallelStyle):
    def _apply(self, module, device_mesh):
        def enter(module, args, mesh):
            return DTensor.from_local(args[0], mesh, [Replicate()])

        return distribute_module(module, device_mesh, input_fn=enter, output_fn=lambda _, out, mesh: out.to_local())


@on_ranks(2, modes=ONE_MODE)
def test_users_styles_and_pytorchs_are_accepted(rank):
    model, plain = on_device(Net)
    plan = {"stem": Replicating(), "blocks.*.up": theirs.ColwiseParallel(), "blocks.*.down": theirs.RowwiseParallel()}
    with line():
        parallelize_module(model, parallelize_plan=plan)
    assert model.stem.weight.placements == (Replicate(),)
    assert type(model.blocks[0].up.forward).__module__.startswith("shardwise")
    train_both(model, plain, replica=ONE_REPLICA)


@pytest.mark.parametrize("source", [0, 1, None])
@on_ranks(2, modes=ONE_MODE)
def test_whose_weights_are_split(rank, source):
    layer = parallelize_module(build(nn.Linear, 4, 6, seed=rank), line(), ColwiseParallel(), src_data_rank=source)
    wanted = build(nn.Linear, 4, 6, seed=rank if source is None else source).weight.chunk(2)[rank]
    assert torch.equal(layer.weight.to_local().cpu(), wanted)


@on_ranks(2)
def test_autograd_features(rank):
    model, plain = on_device(Net, Block, 2)
    split_blocks(model, line())
    for reentrant in (False, True):

        def loss(net, step, r, reentrant=reentrant):
            return net_loss(net, step, r, call=lambda block, x: checkpoint(block, x, use_reentrant=reentrant))

        backward_both(model, plain, loss=loss, replica=ONE_REPLICA)  # adds to the last gradients
    assert_same_gradients(model, plain)

    results, fired = [], []
    for net in (model, plain):
        net.zero_grad()
        up, down = net.blocks[0].up.weight, net.blocks[0].down.weight
        up.register_hook(lambda gradient: gradient * 2)
        down.register_post_accumulate_grad_hook(lambda weight: fired.append(weight.grad is not None))
        x = random(3, 8).requires_grad_()
        results.append(whole(torch.autograd.grad(net(x).sum(), down)[0]))
        assert down.grad is None
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        fired.clear()
        slope.square().sum().backward()
        assert fired == [True]
    assert_close(*results)
    assert_same_gradients(model, plain)


@on_ranks(2, modes=ONE_MODE)
def test_autocast_and_compile(rank):
    model, plain = on_device(Net, Block, 1)
    split_blocks(model, line())
    with torch.autocast(DEVICE, torch.bfloat16):
        output = model.blocks[0].down(model.blocks[0].up(random(3, 8)))
    output.sum().backward()
    assert output.dtype == torch.bfloat16 and model.blocks[0].up.weight.grad.dtype == torch.float32
    model.zero_grad()
    model.compile(backend="aot_eager")
    train_both(model, plain, replica=ONE_REPLICA)


@on_ranks(2, modes=ONE_MODE)
def test_copies_are_separate_models(rank):
    model, plain = on_device(Net)
    backward_both(split_blocks(model, line()), copy.deepcopy(plain), replica=ONE_REPLICA)
    model.zero_grad()
    torch.save(model, saved := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        train_both(twin, copy.deepcopy(plain), replica=ONE_REPLICA)
    assert_same_weights(model, plain)


@on_ranks(4, modes=ONE_MODE)
def test_wrap_1_tensor_parallelism_must_be_innermost(rank):
    with pytest.raises(RuntimeError, match="Found TP device_mesh on the 0 dimension of its parent mesh"):
        split_blocks(Net(), mesh_of(tp=2, dp=2)["tp"])
    with pytest.raises(ValueError, match="takes a 1D mesh"):
        split_blocks(Net(), mesh_of(dp=2, tp=2))


@on_ranks(2, modes=ONE_MODE)
def test_bad_plans_are_refused_and_change_nothing(rank):
    model, good = build(Net), {"blocks.*.up": ColwiseParallel()}
    for bad, error, message in [
        ({"blocks.*.dwon": RowwiseParallel()}, ValueError, r"nearest names are \['blocks.\*.down'"),
        ({"blocks.0.up": ColwiseParallel()}, ValueError, "split twice"),
        ({"blocks.0": RowwiseParallel()}, NotImplementedError, "'blocks.0' is a Block"),
        ({"head": ColwiseParallel(fused=3)}, ValueError, "does not fit the 5 outputs"),
        ({"head": ColwiseParallel(heads=2)}, ValueError, "do not divide into 2 heads"),
        ({"head": ColwiseParallel}, TypeError, "must be a style"),
    ]:
        with pytest.raises(error, match=message):
            parallelize_module(model, line(), {**good, **bad})
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
    with pytest.raises(ValueError, match="fused must be"):
        ColwiseParallel(fused=0)
    with pytest.raises(NotImplementedError, match="max_norm"):
        parallelize_module(nn.Embedding(4, 4, max_norm=1.0), line(), RowwiseParallel())
    with pytest.raises(ShardwiseError, match="takes 4 of its 8 input features"):
        parallelize_module(nn.Linear(8, 8), line(), RowwiseParallel())(random(1, 8))
    with pytest.raises(ValueError, match="before fully_shard"):
        parallelize_module(shard(model), line(), good)


@pytest.mark.parametrize("shards", [False, True])
@on_ranks(4, modes=ONE_MODE)
def test_an_unsplit_parameter_on_a_split_activation_is_pointed_out(rank, shards):
    grid = mesh_of(dp=2, tp=2)
    for follows_advice in (False, True):
        group_for(grid["tp"]).has_warned = False
        model, plain = on_device(Net, Scaled, 2)
        if follows_advice:
            parallelize_module(model, grid["tp"], {"blocks.*.slope": shardwise.SequenceParallel(use_local_output=True)})
        split_blocks(model, grid["tp"])
        with mock.patch.object(logging.getLogger("shardwise"), "warning") as warning:
            (shard(model, mesh=grid["dp"]) if shards else model)(random(3, 8))
        assert [call.args[1:] for call in warning.call_args_list] == [((1,), "'blocks.0.down'")] * (not follows_advice)
    train_both(model, plain, replica=(rank // 2, 2) if shards else ONE_REPLICA)


class Dropping(Block):
    """Records a mask on its split activation and one on its whole output."""

    def __init__(self, hidden=64):
        super().__init__()
        self.up, self.down, self.masks = nn.Linear(8, hidden), nn.Linear(hidden, 8), []

    def forward(self, x):
        inner = self.mask_like(hidden := self.up(x).tanh())
        outer = self.mask_like(output := self.down(hidden * inner))
        self.masks.append((inner, outer))
        return x + output * outer

    def mask_like(self, tensor):
        return F.dropout(torch.ones_like(tensor))


def from_all_ranks(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value.cpu())
    return values


@pytest.mark.parametrize("hidden", [64, 33, 1])
@on_ranks(2)
def test_dropout_masks_are_shared_only_on_whole_activations(rank, hidden):
    model = split_blocks(build(Net, lambda: Dropping(hidden), 2).to(DEVICE), line())
    torch.manual_seed(100 + rank)
    for _ in range(2):
        model(random(40, 8))
    masks = [pair for block in model.blocks for pair in block.masks]
    for inner, outer in masks:
        assert torch.equal(*from_all_ranks(outer))
        assert not torch.equal(*(mask.flatten()[:40] for mask in from_all_ranks(inner)))
    for kind in list(zip(*masks, strict=True))[hidden == 1 :]:
        assert len(torch.stack(kind).unique(dim=0)) == 4


@on_ranks(2, modes=ONE_MODE)
def test_whole_masks_agree_when_a_layer_is_split_on_its_own(rank):
    block = build(Dropping, 1).to(DEVICE)
    parallelize_module(block.up, line(), ColwiseParallel())
    parallelize_module(block, line(), {"down": RowwiseParallel()})(random(40, 8))
    assert torch.equal(*from_all_ranks(block.masks[0][1]))


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2, modes=ONE_MODE)
def test_checkpointing_replays_the_masks(rank, reentrant):
    model, results = split_blocks(build(Net, Dropping, 2).to(DEVICE), line()), []
    for call in (lambda block, x: block(x), lambda block, x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(5)
        model.zero_grad()
        for step in range(2):
            net_loss(model, step, 0, call=call).backward()
        results.append([*(whole(p.grad) for p in model.parameters()), torch.rand(3, device=DEVICE)])
    assert_close(*results)


@on_ranks(2, modes=ONE_MODE)
def test_a_model_without_dropout_leaves_the_generator_alone(rank):
    model = parallelize_module(build(Net).to(DEVICE), line(), {"head": ColwiseParallel()})
    torch.manual_seed(3)
    split_blocks(model, line())(random(3, 8)).sum().backward()
    after = torch.rand(3, device=DEVICE)
    torch.manual_seed(3)
    assert torch.equal(after, torch.rand(3, device=DEVICE))
