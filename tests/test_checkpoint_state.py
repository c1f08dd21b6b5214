"""The `get_` and `set_` functions of `shardwise.checkpoint`."""

import copy

import pytest
import torch
from models import LM, Block, Net, build, lm_loss, on_grid, pair, shard, sharded_pair
from parity import assert_same_weights, train_both
from ranks import DEVICE, ONE_MODE, on_ranks
from torch import nn
from torch.distributed import checkpoint as their_checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions as TheirOptions
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import shardwise
from shardwise.checkpoint import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

FULL = StateDictOptions(full_state_dict=True)


def two_groups(model, lr=0.01):
    by_rank = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    kind = shardwise.optim.AdamW if isinstance(by_rank[0][-2], DTensor) else torch.optim.AdamW
    return kind([{"params": by_rank[0]}, {"params": by_rank[1], "weight_decay": 0.0}], lr=lr)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cpu_offload": True},
        {"full_state_dict": True},
        {"flatten_optimizer_state_dict": True},
        {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.parametrize("on_meta", [False, True])
@on_ranks(4, modes=ONE_MODE)
def test_a_line_of_ranks_resumes_on_a_grid(rank, options, on_meta):
    (model, plain), options = sharded_pair(Net, Block, 1), TheirOptions(**options)
    optimizers = {model: two_groups(model), plain: two_groups(plain)}
    train_both(model, plain, make_optimizer=optimizers.get)
    weights, state = get_state_dict(model, optimizers[model], options=options)
    assert list(weights) == ([] if options.broadcast_from_rank0 and rank else list(plain.state_dict()))
    assert all(isinstance(value, DTensor) != options.full_state_dict for value in weights.values())
    assert all(value.device.type == ("cpu" if options.cpu_offload else DEVICE) for value in weights.values())

    with torch.device("meta" if on_meta else "cpu"):
        resumed = on_grid(build(Net, Block, 1, seed=1))
    optimizers[resumed] = two_groups(resumed, lr=0.5)
    report = set_state_dict(
        resumed, optimizers[resumed], model_state_dict=weights, optim_state_dict=state, options=options
    )
    assert report.missing_keys == report.unexpected_keys == []
    train_both(resumed, plain, make_optimizer=optimizers.get, replica=(rank // 2, 2))


OPTIMIZERS = {
    "ours": shardwise.optim.AdamW,
    "AdamW": torch.optim.AdamW,
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    "NAdam": torch.optim.NAdam,
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, initial_accumulator_value=0.5),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@on_ranks(2, modes=ONE_MODE)
def test_reading_a_fresh_optimizer_changes_nothing(rank, kind):
    model, plain = sharded_pair()
    optimizers = {net: OPTIMIZERS[kind](net.parameters()) for net in (model, plain)}
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1) for optimizer in optimizers.values()]
    size_before = len(optimizers[model].state)
    state = get_optimizer_state_dict(model, optimizers[model])
    assert len(optimizers[model].state) == size_before and all(p.grad is None for p in model.parameters())
    assert list(state["state"]) == [name for name, _ in plain.named_parameters()]
    assert all(entry.get("step", 0) == 0 for entry in state["state"].values())
    assert_same_weights(model, plain)
    set_optimizer_state_dict(model, optimizers[model], state)
    train_both(model, plain, make_optimizer=optimizers.get)
    assert schedulers[0].get_last_lr() == schedulers[1].get_last_lr()


@on_ranks(4, modes=ONE_MODE)
def test_pytorchs_loader_fills_a_fresh_optimizers_dict(rank, tmp_path):
    model, plain = pair(Net)
    optimizers = {on_grid(model): two_groups(model), plain: two_groups(plain)}
    train_both(model, plain, make_optimizer=optimizers.get, replica=(rank // 2, 2))
    their_checkpoint.save(dict(enumerate(get_state_dict(model, optimizers[model]))), checkpoint_id=tmp_path)
    resumed = shard(build(Net, seed=1))
    optimizers[resumed] = two_groups(resumed)
    their_checkpoint.load(both := dict(enumerate(get_state_dict(resumed, optimizers[resumed]))), checkpoint_id=tmp_path)
    set_state_dict(resumed, optimizers[resumed], model_state_dict=both[0], optim_state_dict=both[1])
    train_both(resumed, plain, make_optimizer=optimizers.get)


@on_ranks(2, modes=ONE_MODE)
def test_a_full_dict_is_a_snapshot_with_ties(rank):
    model, plain = sharded_pair(LM)
    optimizers = {
        net: torch.optim.Adam(net.parameters(), eps=0.1) for net in (model, plain)
    }  # a key's bias has no slope
    train_both(model, plain, lm_loss, 1, optimizers.get)
    weights, state = get_state_dict(model, optimizers[model], options=FULL)
    wanted = copy.deepcopy(plain.state_dict())
    train_both(model, plain, lm_loss, 1, optimizers.get)
    assert_close(weights, wanted)
    assert weights["output.weight"] is weights["embedding.weight"] and state["state"]["norm.bias"]["step"] == 1

    with torch.device("meta"):
        loaded = shard(LM(), offload_policy=shardwise.CPUOffloadPolicy())
    set_model_state_dict(loaded, plain.state_dict())
    assert loaded.output.weight is loaded.embedding.weight
    train_both(loaded, plain, lm_loss)


@on_ranks(2, modes=ONE_MODE)
def test_names_are_the_plain_models(rank):
    model, plain = pair(Net)
    model.blocks[0], model.blocks[1] = checkpoint_wrapper(model.blocks[0]), torch.compile(model.blocks[1])
    model = shardwise.FullyShardedDataParallel(model)
    optimizers = [torch.optim.Adam(model.stem.parameters()), torch.optim.Adam(model.blocks.parameters())]
    weights, state = get_state_dict(model, optimizers)
    assert list(weights) == list(plain.state_dict()) and list(state["state"]) == list(weights)[:-2]
    set_state_dict(model, optimizers, model_state_dict=weights, optim_state_dict=state)
    assert [len(optimizer.state) for optimizer in optimizers] == [2, 16]
    replicated = nn.parallel.DistributedDataParallel(plain)
    assert list(get_model_state_dict(replicated)) == list(weights)


@on_ranks(2, modes=ONE_MODE)
def test_parts_of_a_model(rank):
    model, _ = sharded_pair()
    model.blocks.requires_grad_(False)
    trained = get_model_state_dict(model, options=(options := StateDictOptions(ignore_frozen_params=True)))
    assert list(trained) == ["stem.weight", "stem.bias", "head.weight", "head.bias"]
    assert set_model_state_dict(model, trained, options=options).missing_keys == []
    assert list(get_model_state_dict(model, submodules={model.head})) == ["head.weight", "head.bias"]
    options = StateDictOptions(keep_submodule_prefixes=False)
    assert list(get_model_state_dict(model, submodules={model.blocks[2]}, options=options)) == [*Block().state_dict()]


@pytest.mark.parametrize("broadcasts", [False, True])
@on_ranks(2, modes=ONE_MODE)
def test_a_dict_that_does_not_fit_is_refused_on_all_ranks_and_changes_nothing(rank, broadcasts):
    (model, plain), options = sharded_pair(), StateDictOptions(broadcast_from_rank0=broadcasts)
    optimizer, other = torch.optim.Adam(model.parameters()), build(Net, seed=1)
    good, state = get_state_dict(other, torch.optim.Adam(other.parameters()))
    renamed = {name.replace("head", "top"): value for name, value in good.items()}
    partial_state = get_optimizer_state_dict(other, torch.optim.Adam(other.stem.parameters()))
    for weights, optimizer_state, message in [
        (renamed, state, "lacks 'head.weight', 'head.bias' and has 'top.weight'"),
        ({**good, "head.bias": torch.zeros(7)}, state, "'head.bias' has the shape"),
        (good, partial_state, "lacks 'blocks.0.up.weight'"),
    ]:
        if broadcasts and rank:
            weights = optimizer_state = {}
        with pytest.raises(RuntimeError, match=message):
            set_state_dict(
                model, optimizer, model_state_dict=weights, optim_state_dict=optimizer_state, options=options
            )
    assert_same_weights(model, plain)
    assert not optimizer.state
    options.strict = False
    report = set_state_dict(model, optimizer, model_state_dict=renamed, optim_state_dict=partial_state, options=options)
    assert tuple(report) == (["head.weight", "head.bias"], ["top.weight", "top.bias"]) and len(optimizer.state) == 2
    with pytest.raises(ValueError, match="after sharding"):
        get_optimizer_state_dict(model, torch.optim.Adam(other.parameters()))
