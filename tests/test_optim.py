"""`shardwise.optim.AdamW`, stock optimizers and clipping."""

import copy
import math
from functools import partial

import pytest
import torch
from models import Net, net_loss, pair, random, shard, sharded_pair
from parity import assert_same_gradients, assert_same_weights, backward_both, train_both, whole
from ranks import DEVICE, ONE_MODE, mesh_of, on_ranks
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise.optim.runs import joined

ADAM = {"lr": 0.01, "eps": 1e-3}  # a large eps keeps rounding noise from being amplified


def net_with_an_empty_shard():
    net = Net()
    net.head = nn.Linear(8, 1)
    return net


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True, "weight_decay": 0.3, "betas": (0.5, 0.6)},
        {"maximize": True, "lr": torch.tensor(0.001)},
        {"foreach": True},
        {"fused": False},
    ],
)
@on_ranks(2, modes=ONE_MODE)
def test_adamw_matches_pytorchs(rank, options):
    model, plain = sharded_pair(net_with_an_empty_shard)
    optimizers = {}
    for net, kind in ((model, shardwise.optim.AdamW), (plain, torch.optim.AdamW)):
        groups = [
            {"params": net.blocks.parameters()},
            {"params": [*net.stem.parameters(), *net.head.parameters()], "lr": 0.003},
        ]
        optimizers[net] = kind(groups, **{**ADAM, **options})
    train_both(model, plain, lambda net, step, r: net_loss(net, step, r, route=range(step + 1)), 4, optimizers.get)
    ours, theirs = (optimizer.state_dict() for optimizer in optimizers.values())
    assert ours["param_groups"] == theirs["param_groups"]
    state = {index: {name: whole(value) for name, value in each.items()} for index, each in ours["state"].items()}
    assert_close(state, theirs["state"], check_device=False)

    optimizers[model] = shardwise.optim.AdamW([{"params": group["params"]} for group in optimizers[model].param_groups])
    optimizers[model].load_state_dict(copy.deepcopy(ours))
    train_both(model, plain, steps=1, make_optimizer=optimizers.get)


def test_adamw_takes_plain_parameters_of_any_strides_and_a_closure():
    weights = [nn.Parameter(torch.arange(6.0, device=DEVICE).view(2, 3).T.clone()) for _ in range(2)]
    for weight, kind in zip(weights, (shardwise.optim.AdamW, torch.optim.AdamW), strict=True):
        weight.grad = torch.arange(6.0, device=DEVICE).view(3, 2) - 2.5
        assert kind([weight], **ADAM).step(lambda: 7) == 7
    assert_close(*weights)


def test_adamw_may_be_given_to_torch_compile():
    weights = [nn.Parameter(torch.arange(4.0, device=DEVICE)) for _ in range(2)]
    ours, theirs = shardwise.optim.AdamW(weights[:1], **ADAM), torch.optim.AdamW(weights[1:], **ADAM)
    for weight, step in zip(weights, (torch.compile(ours.step, backend="aot_eager"), theirs.step), strict=True):
        for shift in range(3):
            weight.grad = weight.detach() - shift
            step()
    assert_close(*weights)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}])
def test_adamw_steps_a_mix_of_types_exactly_as_pytorchs_fused_one(options):
    results = []
    for kind in (shardwise.optim.AdamW, partial(torch.optim.AdamW, fused=True)):
        types = (torch.float32, torch.bfloat16, torch.float64, torch.float32)
        weights = [nn.Parameter(torch.linspace(-1, 1, 5, dtype=dtype, device=DEVICE)) for dtype in types]
        optimizer = kind(weights, **ADAM, **options)
        for step in range(3):
            for weight in weights[: 2 + step]:  # so that their step counts differ
                weight.grad = weight.detach().cos() - step
            optimizer.step()
        results.append((weights, optimizer.state_dict()["state"]))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
        partial(torch.optim.AdamW, **ADAM),
        partial(torch.optim.AdamW, **ADAM, fused=True),
        partial(torch.optim.RMSprop, lr=0.001, eps=1e-2),
    ],
)
@on_ranks(2, modes=ONE_MODE)
def test_stock_optimizers(rank, make):
    train_both(*sharded_pair(), make_optimizer=lambda net: make(net.parameters()))


@pytest.mark.parametrize("norm_type", [2, 1, math.inf])
@on_ranks(4, modes=ONE_MODE)
def test_clipping_counts_each_weight_once(rank, norm_type):
    model, plain = pair(net_with_an_empty_shard)
    shard(model.blocks[0], mesh=mesh_of(replicate=2, shard=2))
    shardwise.replicate(model.blocks[1])
    shard(model)
    for limit in (0.05, 1000.0):
        backward_both(model, plain)
        norm = shardwise.clip_grad_norm_(model.parameters(), limit, norm_type)
        assert type(norm) is torch.Tensor
        assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), limit, norm_type))
        assert_same_gradients(model, plain)


@pytest.mark.parametrize("others", [1.0, None])
@on_ranks(4, modes=ONE_MODE)
def test_clipping_scales_all_shards_alike_when_ignored_gradients_differ(rank, others):
    model, plain = pair(Net)
    shard(model, mesh=mesh_of(replicate=2, shard=2))
    backward_both(model, plain)
    own, largest = (nn.Parameter(torch.zeros(1, device=DEVICE)) for _ in range(2))
    largest.grad = torch.full_like(largest, 5.0)
    own.grad = largest.grad.clone() if rank == 3 else others and torch.full_like(own, others)
    norm = shardwise.clip_grad_norm_([*model.parameters(), own], 0.05)
    assert_close(norm, nn.utils.clip_grad_norm_([*plain.parameters(), largest], 0.05))
    assert_same_gradients(model, plain)


@on_ranks(2, modes=ONE_MODE)
def test_clipping_sees_a_nan_on_any_rank(rank):
    model, plain = sharded_pair()
    assert shardwise.clip_grad_norm_(model.parameters(), 1.0) == 0
    backward_both(model, plain)
    if rank == 1:
        model.stem.bias.grad.to_local()[0] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        shardwise.clip_grad_norm_(model.parameters(), 1.0, math.inf, error_if_nonfinite=True)
    assert_same_weights(model, plain)


@on_ranks(3)
def test_gradients_that_lie_side_by_side_are_clipped_as_if_apart(rank):
    model, plain = pair(lambda: nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 4)))
    shard(model)
    for step, chosen in enumerate((slice(None), slice(1, None))):
        backward_both(model, plain, step, lambda each, step, rank: each(random(3, 8, seed=10 * step + rank)).sum())
        gradients = [parameter.grad.to_local() for parameter in model.parameters()]
        assert len(joined(gradients)) == 1
        ours = shardwise.clip_grad_norm_([*model.parameters()][chosen], 0.1)
        assert_close(ours, torch.nn.utils.clip_grad_norm_([*plain.parameters()][chosen], 0.1))
        assert_same_gradients(model, plain)
    model[0].weight.grad.to_local().fill_(torch.nan)
    assert shardwise.clip_grad_norm_(model.parameters(), 0.1).isnan()
    model.zero_grad(set_to_none=False)
    assert shardwise.clip_grad_norm_(model.parameters(), 0.1) == 0  # so no NaN was left in the padding
