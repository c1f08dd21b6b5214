"""Code that works on one device, and goes around the usual path through a unit."""

import copy
import io
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from models import Block, Net, build, net_loss, on_grid, pair, random, shard, sharded_pair, tokens
from parity import adam, assert_same_gradients, assert_same_weights, backward_both, is_gathered, train_both, whole
from ranks import COLLECTIVE_MODES, ONE_MODE, on_ranks
from test_auto_shard import tiny_transformer
from test_autograd import AddsALoss
from test_disagreement import routed_loss
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise.checkpoint import load, save
from shardwise.engine.unit import unit_of

BF16 = shardwise.MixedPrecisionPolicy(torch.bfloat16)


def side_losses_only(net, step, rank):
    net_loss(net, step, rank)
    return sum(block.extra_loss for block in net.blocks[: 2 + rank])


def side_loss_of_a_dropped_output(net, step, rank):
    loss = net_loss(net, step, rank, call=lambda block, x: (block(x), x)[block is net.blocks[1]])
    return loss + net.blocks[1].extra_loss


def hooked_activation(net, step, rank):
    seen = []
    with net.blocks[2].down.register_forward_hook(lambda module, inputs, output: seen.append(output)):
        net_loss(net, step, rank)
    return seen[0].square().mean()


def penalty(net, step, rank):
    x = random(3, 8, seed=10 * step + rank).requires_grad_()
    output = net(x)
    return output.square().mean() + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()


def parent_reads_weights(net, step, rank, recomputes=False):
    def call(block, x):
        other = net.blocks[(rank + 1) % 3]
        return block(x) + F.linear(F.linear(x, other.up.weight, other.up.bias), block.up.weight.T).tanh() / 4

    return net_loss(net, step, rank, call=partial(checkpoint, call, use_reentrant=False) if recomputes else call)


def loss_reads_weights(net, step, rank):
    output = net(random(3, 8, seed=10 * step + rank))
    return F.linear(output @ net.head.weight, net.blocks[1].up.weight).tanh().square().mean()


LOSSES = {
    "side losses only": side_losses_only,
    "a dropped output": side_loss_of_a_dropped_output,
    "a hooked activation": hooked_activation,
    "a penalty": penalty,
    "a parent reads": parent_reads_weights,
    "a recomputed parent reads": partial(parent_reads_weights, recomputes=True),
    "the loss reads": loss_reads_weights,
    "opposite routes": partial(routed_loss, [range(12), range(11, -1, -1)]),
    "skips and repeats": partial(routed_loss, [[0, 0, 5, 9, 5, 11], range(12)]),
    "two forwards": lambda net, step, rank: net_loss(net, step, rank) + net_loss(net, 9, rank),
}


@pytest.mark.parametrize("kind", LOSSES)
@on_ranks(2)
def test_it_trains_as_the_plain_model_does(rank, kind):
    model, plain = sharded_pair(Net, AddsALoss, 12)
    train_both(model, plain, lambda *args: LOSSES[kind](*args) / 50)
    with torch.no_grad():
        assert kind == "a penalty" or torch.allclose(LOSSES[kind](model, 0, rank), LOSSES[kind](plain, 0, rank))


@pytest.mark.parametrize("kind", LOSSES)
@on_ranks(2, modes=COLLECTIVE_MODES)
def test_only_the_prefetch_window_is_gathered(rank, kind):
    """That is the running unit, the two that may come next, and one that another rank has asked for."""
    model, counts = sharded_pair(Net, AddsALoss, 12)[0], []

    def count(*_):
        counts.append(sum(map(is_gathered, model.blocks)))

    def count_in_both_directions(module, inputs, output):
        count()
        output.register_hook(count)

    for block in model.blocks:
        block.up.register_forward_hook(count_in_both_directions)
    for step in range(3):
        LOSSES[kind](model, step, rank).backward()
        assert not unit_of(model).tree.history._second_order
    assert 1 <= max(counts) <= 4 and not any(map(is_gathered, model.blocks))


@on_ranks(2)
def test_a_recomputation_reads_a_weight_before_its_unit_runs(rank):
    def loss(net, step, index):
        call = lambda block, x: block(block(x + (x @ block.down.weight).sum(1, keepdim=True) / 9))  # noqa: E731
        return net_loss(net, step, index, call=partial(checkpoint, call, use_reentrant=False))

    for reshards in (True, False):
        train_both(*sharded_pair(reshard_after_forward=reshards), loss)


@on_ranks(2)
def test_a_parent_reads_a_weight_of_a_list_that_has_just_run(rank):
    model, plain = pair(Net)
    shard(list(model.blocks[:2]), *model.blocks[2:], model)

    def loss(net, step, index):
        call = lambda block, x: (block(x) @ net.blocks[1].down.weight)[:, :8]  # noqa: E731
        return net_loss(net, step, index, call=call)

    train_both(model, plain, loss)


@on_ranks(2)
def test_losses_that_read_the_roots_weight_run_backward_in_turn(rank):
    model, plain = sharded_pair()
    for net, ranks, scale in ((model, [rank], 1), (plain, range(2), 0.5)):
        for loss in [loss_reads_weights(net, step, r) for step in range(3) for r in ranks]:
            (scale * loss).backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("reader", ["the parent", "the loss"])
@on_ranks(2)
def test_backwards_in_turn_that_read_a_kept_unit_but_not_its_output(rank, reader):
    def loss(net, step, index):
        def call(block, x):
            block(x)
            return (x @ block.down.weight)[:, :8] if reader == "the parent" else x

        output = net(random(3, 8, seed=100 * step + index), call=call)
        return (output @ net.blocks[1].down.weight[:5] if reader == "the loss" else output).square().mean()

    model, plain = sharded_pair(reshard_after_forward=False)
    for net, ranks, scale in ((model, [rank], 1), (plain, range(2), 0.5)):
        for each in [loss(net, step, index) for step in range(2) for index in ranks]:
            (scale * each).backward()
    assert_same_gradients(model, plain)


@on_ranks(4, modes=ONE_MODE)
def test_a_parent_reads_an_unsplit_weight_on_a_grid(rank):
    def make():
        net = Net()
        net.blocks[1].scale = nn.Parameter(torch.rand(8))
        return net

    model, plain = pair(make)
    loss = lambda net, step, r: net_loss(net, step, r, call=lambda block, x: block(x) * net.blocks[1].scale)  # noqa: E731
    train_both(on_grid(model), plain, loss, replica=(rank // 2, 2))


@on_ranks(2, modes=ONE_MODE)
def test_shards_stay_dtensors_after_a_forward(rank):
    model, plain = sharded_pair()
    with torch.no_grad():
        net_loss(model, 0, rank)
    weight, wanted = model.blocks[0].up.weight, plain.blocks[0].up.weight.detach()
    torch.save(weight, file := io.BytesIO())
    copies = [copy.deepcopy(weight), torch.load(io.BytesIO(file.getvalue()), weights_only=False), weight * 1]
    assert all(type(each) is DTensor and torch.equal(whole(each), wanted) for each in copies)
    with torch.no_grad():
        for net in (model, plain):
            nn.init.ones_(net.blocks[0].up.weight)
            net.blocks[1].up.weight.data.mul_(2)
    train_both(model, plain)


@on_ranks(2)
def test_a_forward_can_update_another_units_weights_but_not_a_copy(rank):
    def averaging(net, block, x):
        slow, fast = net.blocks[3].up, net.blocks[0].up
        if net is model or len(calls) % 2 == 0:  # once per step, though the plain model runs both ranks' batches
            slow.weight.data.mul_(0.5).add_(fast.weight.data * 0.5)
            with torch.no_grad():
                slow.bias.copy_(slow.bias * 0.5 + fast.bias * 0.5)
        calls.extend([None] * (net is plain))
        return block(x) @ fast.weight.detach().T @ fast.weight.data / 4

    (model, plain), calls = sharded_pair(), []
    train_both(model, plain, lambda net, step, r: net_loss(net, step, r, route=[1], call=partial(averaging, net)))
    with pytest.raises(shardwise.ShardwiseError, match=r"changed a gathered copy of 'blocks\.2\.up\.bias'"):
        net_loss(model, 0, rank, route=[1], call=lambda block, x: block(x) + model.blocks[2].up.bias[:8].zero_())


@dataclass
class Notes:
    seen: list
    table: torch.Tensor


class TakesNotes(Block):
    def forward(self, box):
        box["notes"].seen.append(box["notes"].table.dtype)
        box["x"] = super().forward(box["x"])
        self.after = box["x"].sum()
        return box


@on_ranks(2, modes=ONE_MODE)
def test_containers_keep_their_identity_under_mixed_precision(rank):
    model = build(lambda: nn.Sequential(TakesNotes(), TakesNotes()))
    shard(*model, model, mp_policy=BF16)
    box = {"x": random(3, 8), "notes": (notes := Notes([], table := random(2)))}
    assert model(box) is box and box["notes"] is notes
    assert notes.seen == [torch.bfloat16] * 2 and notes.table is table
    box["x"].sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.linspace(0.5, 1.001, 8))

    def forward(self, x):
        return self.down(self.up((x * self.scale).to(getattr(self, "narrow", None))).tanh())


@on_ranks(2, modes=ONE_MODE)
def test_a_buffer_keeps_its_precision_among_narrower_weights(rank):
    model, plain = sharded_pair(Net, Scaled, mp_policy=BF16)
    for parameter in plain.parameters():
        parameter.data = parameter.data.bfloat16()
    for block in plain.blocks:
        block.narrow = torch.bfloat16
    assert_close(output := model(x := random(3, 8, seed=rank)), plain(x.bfloat16()))
    output.sum().backward()
    assert model.blocks[0].scale.dtype is torch.float32


@on_ranks(2, modes=ONE_MODE)
def test_layers_freeze_and_thaw_across_a_resume(rank, tmp_path):
    (model, plain), resumed = sharded_pair(), build(Net, seed=1)
    optimizers = {net: adam(net) for net in (model, plain, shard(*resumed.blocks, resumed))}
    for net in (model, plain):
        net.blocks[0].requires_grad_(False)
    train_both(model, plain, make_optimizer=optimizers.get)
    save({"model": model, "optim": optimizers[model]}, checkpoint_id=tmp_path)
    for net in (resumed, plain):
        net.requires_grad_(True).blocks[1].requires_grad_(False)
    load({"model": resumed, "optim": optimizers[resumed]}, checkpoint_id=tmp_path)
    train_both(resumed, plain, make_optimizer=optimizers.get)


@on_ranks(2)
def test_generate_through_adapters_ends_at_different_lengths(rank):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model, plain = pair(lambda: peft.get_peft_model(tiny_transformer("llama"), config))
    shardwise.auto_shard(model)
    options = {"input_ids": tokens(rank), "max_new_tokens": 2 + 3 * rank, "do_sample": False}
    assert torch.equal(model.generate(**options), plain.generate(**options))
    backward_both(model, plain, loss=lambda net, step, r: net(input_ids=tokens(r), labels=tokens(r)).loss)


class Generating(Net):
    def generate(self, x):
        with torch.no_grad():
            return self(x)


@on_ranks(2)
def test_a_forward_with_no_backward_leaves_the_model_at_rest(rank):
    model, plain = sharded_pair(Generating)
    assert_close(model.generate(random(3, 8)), plain.generate(random(3, 8)))
    for net in (model, plain):
        net.head.weight.data.mul_(2)
        net.double()
    assert_same_weights(model, plain)
