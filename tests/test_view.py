"""`fully_shard.state` (behaviours VIEW)."""

import pytest
from models import MLP, MLPb, build, random, shard, stack
from ranks import on_ranks
from torch import nn

from shardwise import fully_shard, replicate

state = fully_shard.state


def ids(items):
    return sorted(map(id, items))


def sharded_in_part():
    model = build(stack, 2)
    return shard(model[0].in_proj, model[0].out_proj, model)


@on_ranks(1, threads=True)
def test_the_view_is_one_read_only_object(rank):
    model = sharded_in_part()
    view = state(model)
    assert state(model) is view and state(model[1]) is None
    assert [view.is_root, view.all_states, view.module_fqn, view.parameter_fqns] == [None] * 4
    with pytest.raises(AttributeError):
        view.is_root = True


@on_ranks(1, threads=True)
def test_view_1_modules_are_listed_once(rank):
    mlp = build(MLP, 8)
    for model in (build(MLP, 8), nn.Sequential(mlp, mlp)):
        assert ids(state(fully_shard(model)).managed_modules) == ids(model.modules())


@on_ranks(1, threads=True)
def test_view_2_other_units_are_left_out(rank):
    three, two = build(stack, 3), build(stack, 2)
    replicate(three[0])
    for model in (shard(three[2], three), shard(two[0], two)):
        assert ids(state(model).managed_modules) == ids([model, *model[1].modules()])


@on_ranks(1, threads=True)
def test_view_3_parameters_and_buffers_have_no_repeats(rank):
    model = nn.Sequential(*(build(MLPb, 8) for _ in range(3)))
    model[1].in_proj.weight = model[2].in_proj.weight = model[0].in_proj.weight
    model[2].buffer = model[1].buffer
    view = state(fully_shard(model))
    assert ids(view.managed_parameters) == ids(model.parameters()) and len(view.managed_parameters) == 10
    assert ids(view.managed_buffers) == ids(model.buffers()) and len(view.managed_buffers) == 2

    model = nn.Sequential(build(MLPb, 8), build(MLPb, 8))
    view = state(shard(model[0], model))
    assert ids(view.managed_parameters) == ids(model[1].parameters())
    assert ids(view.managed_buffers) == ids(model[1].buffers())


def own_sites(*linears):
    return [[(linear, name)] for linear in linears for name in ("weight", "bias")]


@on_ranks(2, threads=True)
def test_view_4_a_tied_parameter_has_two_sites(rank):
    first, second = model = build(stack, 2)
    second.in_proj.weight = first.in_proj.weight
    wanted = own_sites(first.in_proj, first.out_proj, second.in_proj, second.out_proj)
    wanted[0] += wanted.pop(4)
    assert state(fully_shard(model)).parameter_sites == wanted


@on_ranks(2, threads=True)
def test_view_5_a_reused_module_counts_per_use(rank):
    mlp = build(MLP, 8)
    twice = [sites * 2 for sites in own_sites(mlp.in_proj, mlp.out_proj)]
    assert state(fully_shard(nn.Sequential(mlp, mlp))).parameter_sites == twice

    first, second = model = build(stack, 2)
    second.in_proj = first.in_proj
    wanted = [sites * 2 for sites in own_sites(first.in_proj)] + own_sites(first.out_proj, second.out_proj)
    assert state(fully_shard(model)).parameter_sites == wanted


@on_ranks(2, threads=True)
def test_view_6_and_7_the_first_forward_finds_the_root_and_the_names(rank):
    model = sharded_in_part()
    model(random(2, 8))
    views = [state(module) for module in (model, model[0].in_proj, model[0].out_proj)]
    assert [view.is_root for view in views] == [True, False, False]
    assert views[0].all_states == views
    assert [view.module_fqn for view in views] == ["", "0.in_proj", "0.out_proj"]
    assert [view.parameter_fqns for view in views] == [
        ["1.in_proj.weight", "1.in_proj.bias", "1.out_proj.weight", "1.out_proj.bias"],
        ["0.in_proj.weight", "0.in_proj.bias"],
        ["0.out_proj.weight", "0.out_proj.bias"],
    ]


@on_ranks(2, threads=True)
def test_view_8_the_root_must_run_first(rank):
    model = sharded_in_part()
    model[0].in_proj(random(2, 8))
    with pytest.raises(RuntimeError, match=r"already been lazily initialized for 0\.in_proj.*root module first"):
        model(random(2, 8))
