"""Backward through a sharded model (behaviours GRAD)."""

import copy
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from models import LM, MLP, Block, Net, build, lm_loss, net_loss, pair, random, shard, sharded_pair
from parity import assert_same_gradients, backward_both, matched, train_both, whole
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def assert_parity(rank, model, plain, loss_of):
    size = dist.get_world_size()
    optimizers = [torch.optim.Adam(net.parameters(), lr=0.01) for net in (model, plain)]
    for step in range(10):
        batch = random(2 * size, 24, seed=step)
        loss, plain_loss = loss_of(model(batch[2 * rank : 2 * rank + 2]), step), loss_of(plain(batch), step)
        loss.backward()
        plain_loss.backward()
        for parameter in plain.parameters():
            if parameter.grad is not None:
                parameter.grad /= size
        for optimizer in optimizers:
            optimizer.step()
        dist.all_reduce(total := loss.detach())
        assert_close(total, plain_loss)
        for got, want in matched(model, plain):
            assert_close(got.to_local(), want.chunk(size)[rank])
            assert (got.grad is None) == (want.grad is None)
            if want.grad is not None:
                assert isinstance(got.grad, DTensor)
                assert_close(got.grad.to_local(), want.grad.chunk(size)[rank])
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=step % 2 == 1)


class Pair(nn.Module):
    def __init__(self, uses_second):
        super().__init__()
        self.lin1, self.lin2, self.uses_second = nn.Linear(24, 24), nn.Linear(24, 24), uses_second

    def forward(self, x):
        return (self.lin1(x).relu(), self.lin2(x).relu()) if self.uses_second else self.lin1(x).relu()


@pytest.mark.parametrize("reshard", [True, False, 2])
@on_ranks(2, 4)
def test_grad_1_an_output_falls_out_of_use(rank, reshard):
    model, plain = pair(Pair, True)
    shard(model.lin1, model, reshard_after_forward=reshard)
    assert_parity(rank, model, plain, lambda both, step: (both[0] * both[1] if step < 3 else both[0]).sum())


@pytest.mark.parametrize("reshard", [True, False, 2])
@on_ranks(2, 4)
def test_grad_2_a_unit_is_never_called(rank, reshard):
    model, plain = pair(Pair, False)
    shard(model.lin1, model.lin2, model, reshard_after_forward=reshard)
    assert_parity(rank, model, plain, lambda output, step: output.sum())
    assert model.lin2.weight.grad is None


Named = namedtuple("Named", ["x", "spare"])


@dataclass
class Record:
    x: torch.Tensor


CONTAINERS = {
    list: (lambda x: [x], lambda box: box[0]),
    tuple: (lambda x: (x,), lambda box: box[0]),
    Named: (lambda x: Named(x, torch.ones_like(x)), lambda box: box.x),
    dict: (lambda x: {"x": x}, lambda box: box["x"]),
    Record: (Record, lambda box: box.x),
    SimpleNamespace: (lambda x: SimpleNamespace(x=x), lambda box: box.x),
}


class Boxed(nn.Module):
    def __init__(self, kind, unpacks, packs):
        super().__init__()
        self.kind, self.unpacks, self.packs = kind, unpacks, packs
        self.layers = nn.Sequential(
            *(part for _ in range(2 * unpacks * packs) for part in (nn.Linear(24, 24), nn.ReLU()))
        )

    def forward(self, x):
        pack, unpack = CONTAINERS[self.kind]
        assert type(x) is (self.kind if self.unpacks else torch.Tensor)
        x = self.layers(unpack(x) if self.unpacks else x)
        return pack(x) if self.packs else x


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.modes_in_turn
@on_ranks(2, 4)
def test_grad_3_activations_travel_in_containers(rank, kind):
    roles = [(False, True), *[(True, True)] * 3, (True, False)]
    model, plain = pair(lambda: nn.Sequential(*(Boxed(kind, *role) for role in roles)))
    assert_parity(rank, shard(*model, model), plain, lambda output, step: output.sum())


def count_hook_calls(model):
    calls = dict.fromkeys(dict(model.named_parameters()), 0)

    def count(name, parameter):
        assert parameter.grad is not None
        calls[name] += 1

    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(partial(count, name))
    return calls


@on_ranks(2, threads=True)
def test_grad_4_each_hook_fires_once(rank):
    model = build(MLP, 8)
    calls = count_hook_calls(shard(model.in_proj, model.out_proj, model))
    model(random(2, 8, seed=rank)).sum().backward()
    assert list(calls.values()) == [1] * 4


@on_ranks(2)
def test_grad_5_optimizers_can_step_in_backward(rank):
    def trainer(parameters):
        optimizer = torch.optim.AdamW(parameters, lr=0.01, foreach=False)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)

        def update(*_):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

        return update

    model, usual = (shard(*lm.blocks, lm) for lm in (build(LM), build(LM)))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(trainer([parameter]))
    update = trainer(usual.parameters())
    for step in range(10):
        losses = [lm_loss(lm, step, rank) for lm in (model, usual)]
        for loss in losses:
            loss.backward()
        update()
        assert torch.equal(*losses)
        assert all(torch.equal(a.to_local(), b.to_local()) for a, b in matched(model, usual))


class RecomputesInside(Block):
    reentrant = False

    def forward(self, x):
        return x + self.down(checkpoint(self.up, x, use_reentrant=self.reentrant).tanh())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["around", "inside", "around two", "every other"])
@pytest.mark.modes_in_turn
@on_ranks(2)
def test_activation_checkpointing(rank, reentrant, where):
    model, plain = sharded_pair(Net, RecomputesInside if where == "inside" else Block)
    for block in (*model.blocks, *plain.blocks):
        block.reentrant = reentrant
    recompute = partial(checkpoint, use_reentrant=reentrant)
    call = {
        "around": recompute,
        "inside": lambda block, x: block(x),
        "around two": lambda block, x: recompute(lambda y: block(block(y)).sin(), x),
        "every other": lambda block, x: recompute(block, x) if block in model.blocks[::2] else block(x),
    }[where]
    calls = count_hook_calls(model)
    train_both(model, plain, partial(net_loss, call=call))
    assert set(calls.values()) == {3}


@on_ranks(2)
def test_several_forwards_before_one_backward_reduce_once(rank):
    model, plain = sharded_pair()
    calls = count_hook_calls(model)
    train_both(model, plain, lambda net, step, r: net_loss(net, step, r) + net_loss(net, 9, r, route=(1, 1, 0)))
    assert set(calls.values()) == {3}


@on_ranks(2)
def test_backwards_in_any_order_and_repeated(rank):
    model, plain = sharded_pair()
    for net, ranks, scale in ((model, [rank], 1), (plain, range(2), 0.5)):
        first, second = (scale * sum(net_loss(net, step, r) for r in ranks) for step in range(2))
        first.backward(retain_graph=True)
        with torch.no_grad():
            net_loss(net, 5, rank)
        second.backward()
        first.backward()
    assert_same_gradients(model, plain)


@on_ranks(2)
def test_a_forward_without_backward_leaves_no_stale_weights(rank):
    model, plain = sharded_pair(reshard_after_forward=False)
    for net in (model, plain):
        net_loss(net, 0, rank)
        with torch.no_grad():
            for parameter in net.parameters():
                parameter.mul_(0.5)
    train_both(model, plain)


@on_ranks(2)
def test_zero_grad_between_forward_and_backward(rank):
    model, plain = sharded_pair()
    backward_both(model, copy.deepcopy(plain))

    def loss(net, step, index):
        value = net_loss(net, step, index)
        if net is model:
            net.zero_grad()
        return value

    train_both(model, plain, loss)


@on_ranks(2)
def test_the_roots_weights_can_be_used_after_its_forward(rank):
    model, plain = sharded_pair()

    def loss(net, step, index):
        x = random(3, 8, seed=index).requires_grad_()
        value = (net(x) @ net.head.weight).square().mean()
        torch.autograd.grad(value, x, retain_graph=True)  # the weights must outlast this backward too
        return value

    train_both(model, plain, loss)


class ReturnsView(Block):
    def forward(self, x):
        return self.down(self.up(x).tanh()).view(-1, 8)


class ReturnsWeight(Block):
    def forward(self, x):
        return self.up.weight[:3]


@on_ranks(2)
def test_outputs_that_are_views(rank):
    train_both(*sharded_pair(Net, ReturnsView), partial(net_loss, call=lambda block, x: block(x).add_(x)))
    train_both(*sharded_pair(Net, ReturnsWeight), partial(net_loss, call=lambda block, x: block(x) * x))


class AddsALoss(Block):
    def forward(self, x):
        output = super().forward(x)
        self.extra_loss = self.up(x).square().mean()
        return output


@on_ranks(2)
def test_a_loss_computed_after_a_blocks_output(rank):
    def loss(net, step, index):
        return net_loss(net, step, index) + sum(block.extra_loss for block in net.blocks)

    train_both(*sharded_pair(Net, AddsALoss), loss)


@on_ranks(2)
def test_a_gradient_penalty(rank):
    def loss(net, step, index):
        x = random(3, 8, seed=10 * step + index).requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return slope.square().mean() + net_loss(net, step, index)

    train_both(*sharded_pair(), loss)


@on_ranks(2)
def test_gradients_of_chosen_parameters(rank):
    model, plain = sharded_pair()
    mean = sum(net_loss(plain, 0, other) for other in range(2)) / 2
    wanted = torch.autograd.grad(mean, list(plain.parameters()), retain_graph=True)
    assert_close(list(map(whole, torch.autograd.grad(net_loss(model, 0, rank), list(model.parameters())))), wanted)
    assert all(parameter.grad is None for parameter in model.parameters())
    net_loss(model, 0, rank).backward(inputs=list(model.blocks[1].parameters()))
    mean.backward(inputs=list(plain.blocks[1].parameters()))
    assert_same_gradients(model, plain)


@on_ranks(2)
def test_a_parameters_gradient_hook_sees_the_average(rank):
    model, plain = sharded_pair()
    for net in (model, plain):
        net.blocks[1].up.weight.register_hook(lambda gradient: gradient * 3)
    train_both(model, plain)


class SharesOneGradient(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(3, 8)), nn.Parameter(torch.randn(3, 8))

    def forward(self, x):
        return x + (self.a + self.b)


@on_ranks(1, 2)
def test_gradients_that_autograd_shares_stay_separate(rank):
    model, plain = sharded_pair(Net, SharesOneGradient)
    for step in range(3):
        model.set_requires_gradient_sync(step != 1)
        backward_both(model, plain, step)
    assert_same_gradients(model, plain)
