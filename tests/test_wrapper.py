"""`FullyShardedDataParallel`."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from models import LM, Block, MLPb, Net, build, lm_loss, net_loss, pair, random, tokens
from parity import assert_same_gradients, assert_same_weights, backward_both, is_gathered, train_both
from ranks import COLLECTIVE_MODES, DEVICE, ONE_MODE, mesh_of, on_ranks
from test_auto_shard import tiny_transformer
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import wrap as their_wrap
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import shardwise
from shardwise import FullyShardedDataParallel as FSDP
from shardwise import MixedPrecision, ShardingStrategy, StateDictType
from shardwise.checkpoint.names import plain_name
from shardwise.wrapper import wrap as our_wrap

BLOCKS = our_wrap.ModuleWrapPolicy([Block])


def wrapped_pair(make=Net, **options):
    model, plain = pair(make)
    return FSDP(model, **{"auto_wrap_policy": BLOCKS, **options}), plain


def wrapped_names(model):
    return [plain_name(model, name) for name, module in model.named_modules() if isinstance(module, FSDP)]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


@pytest.mark.parametrize(
    ("strategy", "placements"),
    [
        ("FULL_SHARD", (Shard(0),)),
        ("SHARD_GRAD_OP", (Shard(0),)),
        ("NO_SHARD", (Replicate(),)),
        ("HYBRID_SHARD", (Replicate(), Shard(0))),
        ("_HYBRID_SHARD_ZERO2", (Replicate(), Shard(0))),
    ],
)
@on_ranks(4, modes=COLLECTIVE_MODES)
def test_strategies(rank, strategy, placements):
    grid = mesh_of(replicate=2, shard=2)
    places = [{"device_mesh": grid}, {"process_group": tuple(reversed(grid.get_all_groups()))}, {}]
    for place in places if "HYBRID" in strategy else [{}, {"process_group": dist.group.WORLD}]:
        model, plain = wrapped_pair(sharding_strategy=fsdp.ShardingStrategy[strategy], **place)
        assert {parameter.placements for parameter in model.parameters()} == {placements}
        train_both(model, plain, steps=2)
        if strategy != "NO_SHARD":
            net_loss(model, 0, rank)
            assert is_gathered(model.blocks[0].module) == (strategy in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2"))


@pytest.mark.parametrize("library", ["shardwise", "pytorch"])
@on_ranks(2, modes=ONE_MODE)
def test_wrap_policies(rank, library):
    wrap = {"shardwise": our_wrap, "pytorch": their_wrap}[library]
    blocks, layers = ["", "blocks.0", "blocks.1"], ["blocks.0.up", "blocks.0.down", "blocks.1.up", "blocks.1.down"]
    for policy, expected in [
        (None, [""]),
        (wrap.ModuleWrapPolicy([Block]), blocks),
        (partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}), blocks),
        (partial(wrap.lambda_auto_wrap_policy, lambda_fn=lambda module: isinstance(module, Block)), blocks),
        (wrap.CustomPolicy(lambda module: isinstance(module, Block)), blocks),
        (partial(wrap.size_based_auto_wrap_policy, min_num_params=200), blocks),
        (partial(wrap.size_based_auto_wrap_policy, min_num_params=100), ["", *layers]),
        (wrap.always_wrap_policy, [*blocks, *layers, "stem", "head"]),
    ]:
        model, plain = wrapped_pair(lambda: Net(count=2), auto_wrap_policy=policy)
        assert sorted(wrapped_names(model)) == sorted(expected)
        train_both(model, plain, steps=1)

    unsharded = {"sharding_strategy": ShardingStrategy.NO_SHARD}
    model, plain = wrapped_pair(auto_wrap_policy=wrap.CustomPolicy(lambda m: isinstance(m, Block) and unsharded))
    assert [m.weight.placements for m in (model.stem, model.blocks[0].up)] == [(Shard(0),), (Replicate(),)]
    train_both(model, plain, steps=1)


@on_ranks(2, threads=True)
def test_wrapping_by_hand_and_checkpointing_afterwards(rank):
    model, plain = pair(Net)
    assert our_wrap.wrap(model.stem) is model.stem
    with our_wrap.enable_wrap(wrapper_cls=FSDP):
        model.blocks[1] = our_wrap.wrap(model.blocks[1])
    model = FSDP(model, auto_wrap_policy=BLOCKS)
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    assert len(FSDP.fsdp_modules(model)) == 5 and FSDP.fsdp_modules(model, root_only=True) == [model]
    assert model.check_is_root() and not model.blocks[1].check_is_root() and isinstance(model.module, Net)
    train_both(model, plain)
    assert_close(model.state_dict(), plain.state_dict())


@on_ranks(2, modes=ONE_MODE)
def test_a_deep_copy_is_a_separate_model(rank):
    model, plain = wrapped_pair()
    train_both(model, plain, steps=1)
    train_both(copy.deepcopy(model), copy.deepcopy(plain))
    train_both(model, plain, steps=1)


@on_ranks(2, modes=ONE_MODE)
def test_methods_of_the_module_work_through_the_wrapper(rank):
    model, plain = pair(tiny_transformer, "gpt2")
    model = FSDP(model, auto_wrap_policy=our_wrap.ModuleWrapPolicy([type(model.transformer.h[0]), nn.Embedding]))
    options = {"max_new_tokens": 2 + rank, "do_sample": False}
    want = plain.generate(tokens(rank), **options)
    assert torch.equal(model.generate(tokens(rank), **options), want)
    with FSDP.summon_full_params(model, recurse=False, writeback=False):
        assert torch.equal(model.generate(tokens(rank), **options), want)
    assert isinstance(FSDP(nn.Sequential(nn.Linear(2, 2)))[0], nn.Linear)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.batch_norm, self.layer_norm = MLPb(8), nn.BatchNorm1d(8), nn.LayerNorm(8)

    def forward(self, x):
        return self.layer_norm(self.batch_norm(self.mlp(x)))


@on_ranks(2, modes=ONE_MODE)
def test_mixed_precision(rank):
    low, seen = torch.bfloat16, {}
    precision = fsdp.MixedPrecision(low, torch.float32, low, _module_classes_to_ignore=(nn.BatchNorm1d, nn.LayerNorm))
    model, plain = wrapped_pair(Normed, mixed_precision=precision)
    for layer in (model.mlp.in_proj, model.batch_norm, model.layer_norm.module):
        layer.register_forward_pre_hook(lambda m, args: seen.update({len(seen): (m.weight.dtype, args[0].dtype)}))
    (output := model(random(6, 8))).sum().backward()
    assert list(seen.values()) == [(low, low), (torch.float32, low), (torch.float32, torch.float32)]
    assert output.dtype == model.mlp.buffer.dtype == low
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}
    assert [v.dtype for v in model.state_dict().values()] == [v.dtype for v in plain.state_dict().values()]


@on_ranks(2)
def test_cpu_offload(rank):
    model, plain = wrapped_pair(cpu_offload=fsdp.CPUOffload(offload_params=True))
    assert all(parameter.to_local().is_cpu for parameter in model.parameters())
    train_both(model, plain)
    assert_close(model.state_dict(), plain.state_dict(), check_device=False)
    with FSDP.summon_full_params(model):
        assert_close(model.stem.weight, plain.stem.weight)


@on_ranks(2, modes=ONE_MODE)
def test_ignored_modules_and_parameters(rank):
    model = build(Net).to(DEVICE)
    model = FSDP(
        model, auto_wrap_policy=BLOCKS, ignored_modules=iter([model.blocks[0]]), ignored_states=[model.head.bias]
    )
    plain_ones = [plain_name(model, name) for name, p in model.named_parameters() if not isinstance(p, DTensor)]
    assert plain_ones == [*(f"blocks.0.{name}" for name, _ in Block().named_parameters()), "head.bias"]
    net_loss(model, 0, rank).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@on_ranks(2)
def test_only_the_first_rank_needs_the_weights(rank):
    plain = pair(LM)[1]
    with torch.device("meta") if rank else nullcontext():
        model = build(LM)
    model = FSDP(
        model,
        auto_wrap_policy=our_wrap.ModuleWrapPolicy([type(model.blocks[0])]),
        param_init_fn=lambda module: module.to_empty(device=DEVICE, recurse=False),
        sync_module_states=True,
        device_id=torch.empty(0, device=DEVICE).device,
    )
    assert model.output.weight is model.embedding.weight
    train_both(model, plain, lm_loss)


@on_ranks(2, modes=ONE_MODE)
def test_a_model_on_meta_is_initialized(rank):
    with torch.device("meta"):
        model, bare = MLPb(8), nn.Module()
        bare.weight = nn.Parameter(torch.empty(3))
    torch.manual_seed(0)
    model = FSDP(model)
    assert 0 < model.state_dict()["in_proj.weight"].abs().max() <= 8**-0.5 and model(random(2, 8)).isfinite().all()
    with pytest.raises(ValueError, match="Pass a param_init_fn"):
        FSDP(bare)


@on_ranks(2)
def test_no_sync_and_clipping(rank):
    model, plain = wrapped_pair()
    with model.no_sync():
        backward_both(model, plain, 0)
    assert all(parameter.grad is None for parameter in model.parameters())
    backward_both(model, plain, 1)
    assert_close(model.clip_grad_norm_(0.01), nn.utils.clip_grad_norm_(plain.parameters(), 0.01))
    assert_same_gradients(model, plain)
    with pytest.raises(RuntimeError, match="outermost"):
        model.blocks[0].clip_grad_norm_(1.0)


@on_ranks(2, modes=COLLECTIVE_MODES)
def test_a_communication_hook_reduces(rank):
    def hook(calls, gradient, output):
        calls.append(len(gradient))
        dist.all_reduce(gradient)
        output.copy_(gradient.chunk(2)[rank] / 2)

    (model, plain), calls = wrapped_pair(), []
    model.register_comm_hook(calls, hook)
    train_both(model, plain, steps=1)
    assert len(calls) == 5
    with pytest.raises(NotImplementedError, match="reduce_dtype"):
        FSDP(Net(), sharding_strategy=ShardingStrategy.NO_SHARD).register_comm_hook(None, hook)


@pytest.mark.parametrize("writeback", [True, False])
@on_ranks(2)
def test_summoned_parameters_can_be_changed(rank, writeback):
    model, plain = wrapped_pair()
    backward_both(model, plain)
    net_loss(model, 0, rank)  # leaves the root gathered
    changed = copy.deepcopy(plain)
    with FSDP.summon_full_params(model, writeback=writeback, with_grads=True), torch.no_grad():
        assert_close(dict(model.named_parameters()), dict(plain.named_parameters()))
        for got, want, other in zip(model.parameters(), plain.parameters(), changed.parameters(), strict=True):
            assert_close(got.grad, want.grad)
            for tensor in (got, got.grad, other, *([want, want.grad] if writeback else [])):
                tensor.mul_(0.5)
        assert_close(net_loss(model, 0, rank), net_loss(changed, 0, rank))
        assert_close(model.state_dict(), changed.state_dict())
    assert_same_gradients(model, plain)
    train_both(model, plain)


@on_ranks(2, modes=ONE_MODE)
def test_summoning_less(rank):
    model, plain = wrapped_pair(mixed_precision=MixedPrecision(torch.bfloat16))
    with FSDP.summon_full_params(model, recurse=False):
        assert torch.equal(model.stem.weight, plain.stem.weight) and isinstance(model.blocks[0].up.weight, DTensor)
    with FSDP.summon_full_params(model, writeback=False, rank0_only=True, offload_to_cpu=True):
        assert all(isinstance(p, DTensor) if rank else type(p) is nn.Parameter and p.is_cpu for p in model.parameters())
    with pytest.raises(NotImplementedError, match="writeback=False"), FSDP.summon_full_params(model, rank0_only=True):
        pass
    with pytest.raises(KeyError), FSDP.summon_full_params(model):
        raise KeyError
    assert_same_weights(model, plain)


@on_ranks(2)
def test_apply_sees_whole_parameters(rank):
    model, plain = wrapped_pair()
    for net in (model, plain):
        torch.manual_seed(1)
        net.apply(lambda module: isinstance(module, nn.Linear) and nn.init.orthogonal_(module.weight))
    train_both(model, plain)


@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT"])
@pytest.mark.parametrize("first_only", [False, True])
@on_ranks(2, modes=ONE_MODE)
def test_each_state_dict_type_resumes_a_run(rank, kind, first_only):
    model, plain = wrapped_pair()
    optimizers = {model: adamw(model), plain: adamw(plain)}
    train_both(model, plain, make_optimizer=optimizers.get)
    first_only &= (is_full := kind == "FULL_STATE_DICT")
    configs = [fsdp.FullStateDictConfig(True, False), fsdp.FullOptimStateDictConfig(True, True)] if first_only else []
    with FSDP.state_dict_type(model, fsdp.StateDictType[kind], *configs):
        assert FSDP.get_state_dict_type(model).state_dict_type is StateDictType[kind]
        weights, state = model.state_dict(), FSDP.optim_state_dict(model, optimizers[model])
    assert FSDP.get_state_dict_type(model).state_dict_type is StateDictType.FULL_STATE_DICT
    assert list(weights) == list(plain.state_dict()) and (state == {}) == (first_only and rank > 0)
    assert all(isinstance(value, DTensor) != is_full for value in weights.values())

    resumed = FSDP(build(Net, seed=1), auto_wrap_policy=BLOCKS)
    optimizers[resumed] = torch.optim.AdamW(resumed.parameters(), lr=0.5)
    FSDP.set_state_dict_type(resumed, StateDictType[kind], *configs)
    resumed.load_state_dict(weights)
    optimizers[resumed].load_state_dict(FSDP.optim_state_dict_to_load(resumed, optimizers[resumed], state))
    train_both(resumed, plain, make_optimizer=optimizers.get)


@on_ranks(2, modes=ONE_MODE)
def test_state_dicts_of_a_wrapper_inside_a_plain_module(rank):
    inner, plain = wrapped_pair(LM)
    model, plain = nn.ModuleDict({"first": nn.Linear(2, 2), "lm": inner}), nn.ModuleDict({"lm": plain})
    report = model.load_state_dict({**plain.state_dict(), "lm.extra": torch.zeros(1)}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["first.weight", "first.bias"], ["lm.extra"])
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, shardwise.FullStateDictConfig(True, True)):
        state = model.state_dict()
    assert list(state) == ["first.weight", "first.bias", *([] if rank else plain.state_dict())]
    assert rank or state["lm.output.weight"] is state["lm.embedding.weight"]


@pytest.mark.parametrize("way", ["shard", "scatter", "flatten", "to a plain model"])
@on_ranks(2, modes=ONE_MODE)
def test_the_older_optimizer_helpers(rank, way):
    model, plain = wrapped_pair()
    optimizers = {model: adamw(model), plain: adamw(plain)}
    train_both(model, plain, make_optimizer=optimizers.get)
    old, new = optimizers[model], adamw(model)
    if way == "shard":
        named = FSDP.rekey_optim_state_dict(optimizers[plain].state_dict(), fsdp.OptimStateKeyType.PARAM_NAME, plain)
        new.load_state_dict(FSDP.shard_full_optim_state_dict(named, model))
    elif way == "scatter":
        full = FSDP.full_optim_state_dict(model, old)
        assert bool(full) == (rank == 0)
        new.load_state_dict(FSDP.scatter_full_optim_state_dict(full or None, model, optim=new))
    elif way == "flatten":
        new.load_state_dict(
            FSDP.flatten_sharded_optim_state_dict(FSDP.sharded_optim_state_dict(model, old), model, new)
        )
    else:
        full, new, optimizers[plain] = FSDP.full_optim_state_dict(model, old, rank0_only=False), old, adamw(plain)
        optimizers[plain].load_state_dict(
            FSDP.rekey_optim_state_dict(full, shardwise.OptimStateKeyType.PARAM_ID, plain)
        )
    train_both(model, plain, make_optimizer={**optimizers, model: new}.get)


@on_ranks(2, modes=ONE_MODE)
def test_bad_arguments_are_refused_and_change_nothing(rank):
    model = Net()
    for options, error, message in [
        ({"sharding_strategy": "FULL_SHARD"}, TypeError, "must be a ShardingStrategy"),
        ({"mixed_precision": shardwise.MixedPrecisionPolicy()}, TypeError, "must be a MixedPrecision"),
        ({"mixed_precision": MixedPrecision(keep_low_precision_grads=True)}, ValueError, "keep_low_precision_grads"),
        ({"cpu_offload": True}, TypeError, "must be a CPUOffload"),
        ({"auto_wrap_policy": [Block]}, TypeError, "auto_wrap_policy must be"),
        ({"device_mesh": mesh_of(a=1, b=2)}, ValueError, "FULL_SHARD does not fit"),
        ({"device_mesh": mesh_of(dp=2), "process_group": dist.group.WORLD}, ValueError, "not both"),
        ({"ignored_states": ["stem"]}, TypeError, "Only modules and parameters"),
    ]:
        with pytest.raises(error, match=message):
            FSDP(model, **options)
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
    with pytest.raises(TypeError, match="must be a ShardedStateDictConfig"):
        FSDP.set_state_dict_type(FSDP(model), StateDictType.SHARDED_STATE_DICT, shardwise.FullStateDictConfig())
