"""The options of `fully_shard` and the methods of `FSDPModule`."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from models import LM, Block, Net, lm_loss, net_loss, pair, random, shard, sharded_pair
from parity import assert_same_gradients, backward_both, is_gathered, matched, sgd, train_both, whole
from ranks import COLLECTIVE_MODES, DEVICE, ONE_MODE, mesh_of, on_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

import shardwise
from shardwise import fully_shard


@pytest.mark.parametrize("reshard", [None, True, False, 1, 2])
@pytest.mark.parametrize("sizes", [{"dp": 4}, {"replicate": 2, "shard": 2}])
@on_ranks(4)
def test_meshes_and_resharding(rank, sizes, reshard):
    train_both(*sharded_pair(LM, mesh=mesh_of(**sizes), reshard_after_forward=reshard), lm_loss)


@on_ranks(1, 3)
def test_odd_rank_counts(rank):
    train_both(*sharded_pair())


@on_ranks(2)
def test_lists_of_modules(rank):
    model, plain = pair(Net)
    shard(list(model.blocks[:2]), [model.blocks[2], model.head], model)
    assert fully_shard.state(model.blocks[0]) is fully_shard.state(model.blocks[1])
    train_both(model, plain)
    train_both(model, plain, lambda net, step, r: net_loss(net, step, r, route=[1]) + net.head(random(3, 8)).sum())


@on_ranks(2)
def test_blocks_without_a_sharded_root(rank):
    model, plain = pair(lambda: nn.Sequential(Block(), Block(), Block()))
    shard(*model)
    train_both(model, plain)


@on_ranks(2, 4)
def test_shard_placement_fn(rank):
    model, plain = sharded_pair(shard_placement_fn=lambda parameter: Shard(-1) if parameter.ndim == 2 else None)
    assert model.head.weight.placements == (Shard(1),)
    assert torch.equal(model.head.weight.to_local(), plain.head.weight.chunk(dist.get_world_size(), 1)[rank])
    train_both(model, plain)


@on_ranks(2)
def test_freezing_and_thawing(rank):
    model, plain = sharded_pair()
    for frozen in (["stem", "blocks.0", "blocks.2.up"], ["blocks.1", "head"], []):
        for net in (model, plain):
            net.requires_grad_(True)
            for name in frozen:
                net.get_submodule(name).requires_grad_(False)
        train_both(model, plain, steps=2)


@on_ranks(2)
def test_a_weight_tied_across_units(rank):
    model, plain = pair(LM)
    shard(model.embedding, *model.blocks, model.output, model)
    train_both(model, plain, lm_loss)
    assert model.embedding.weight is model.output.weight


@on_ranks(2)
def test_ignored_parameters_keep_their_own_gradients(rank):
    model, plain = pair(Net)
    alone = copy.deepcopy(plain)
    shard(*model.to(DEVICE).blocks, model, ignored_params={model.head.bias})
    backward_both(model, plain)
    net_loss(alone, 0, rank).backward()
    assert type(model.head.bias) is nn.Parameter
    assert_close(model.head.bias.grad, alone.head.bias.grad)
    assert_close(whole(model.head.weight.grad), plain.head.weight.grad)


class Odd(Block):
    def __init__(self):
        super().__init__()
        self.gate, self.nothing = nn.Parameter(torch.tensor(0.8)), nn.Parameter(torch.empty(0, 3))
        self.precise = nn.Parameter(torch.randn(8, dtype=torch.float64).half().double())
        self.codes = nn.Parameter(torch.arange(8, dtype=torch.int8), requires_grad=False)

    def forward(self, x):
        return super().forward(x) * self.gate + (self.precise * self.codes).float() / 9 + self.nothing.sum()


@on_ranks(2)
def test_scalars_empty_tensors_and_mixed_types(rank):
    train_both(*sharded_pair(Net, Odd), steps=1)


@pytest.mark.parametrize("library", [shardwise, fsdp], ids=["our policy", "their policy"])
@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
@pytest.mark.modes_in_turn
@on_ranks(1, 2)
def test_mixed_precision(rank, library, reduce_dtype):
    policy = library.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype, output_dtype=torch.float32)
    model, plain = pair(Net)
    shard(*model.blocks, mp_policy=library.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype))
    fully_shard(model, mp_policy=policy)
    size, x = dist.get_world_size(), random(3, 8, seed=rank)
    assert_close(model(x), plain.bfloat16()(x.bfloat16()).float(), rtol=0, atol=0)
    net_loss(model, 0, rank).backward()
    losses = [plain(random(3, 8, seed=other).bfloat16()).float().square().mean() for other in range(size)]
    terms = zip(*(torch.autograd.grad(loss, list(plain.parameters())) for loss in losses), strict=True)
    summed_in = reduce_dtype or (torch.float32 if torch.__version__ >= "2.15" else torch.bfloat16)
    for parameter, gradients in zip(model.parameters(), terms, strict=True):
        assert parameter.dtype == parameter.grad.dtype == torch.float32
        assert_close(whole(parameter.grad), (sum(g.to(summed_in) for g in gradients) / size).float())


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older releases lack these options")
@on_ranks(2, modes=ONE_MODE)
def test_newer_options_of_pytorch_are_refused_and_not_ignored(rank):
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, param_dtype_override_fn=lambda parameter: parameter.dtype)
    for distribute in (fully_shard, shardwise.replicate):
        with pytest.raises(NotImplementedError, match="param_dtype_override_fn"):
            distribute(nn.Linear(2, 2), mp_policy=policy)
    (narrow := nn.Linear(2, 2).bfloat16()).weight.grad_dtype = torch.float32
    with pytest.raises(ValueError, match=r"'weight'.*grad_dtype"):
        fully_shard(narrow)
    with pytest.raises(NotImplementedError, match="set_manual_backward_finalization"):
        fully_shard(nn.Linear(2, 2)).set_manual_backward_finalization(True)


@on_ranks(2)
def test_a_float16_mean_does_not_overflow(rank):
    policy = shardwise.MixedPrecisionPolicy(torch.float16, torch.float16)
    model = fully_shard(nn.Linear(2, 2, bias=False), mp_policy=policy)
    model(torch.full((1, 2), 40000.0)).sum().backward()
    assert (model.weight.grad.to_local() == 40000).all()


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.modes_in_turn
@on_ranks(1, 2)
def test_cpu_offload(rank, pin_memory):
    model, plain = sharded_pair(offload_policy=shardwise.CPUOffloadPolicy(pin_memory))
    train_both(model, plain)
    backward_both(model, plain)
    assert_close(
        shardwise.clip_grad_norm_(model.parameters(), 0.1).cpu(),
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1).cpu(),
    )
    assert_same_gradients(model, plain)
    assert all(p.device.type == p.grad.device.type == "cpu" for p in model.parameters())


@pytest.mark.parametrize("method", [None, "set_requires_gradient_sync", "set_requires_all_reduce"])
@pytest.mark.parametrize("reshards", [True, False])
@pytest.mark.modes_in_turn
@on_ranks(4)
def test_gradient_accumulation(rank, method, reshards):
    model, plain = sharded_pair(mesh=mesh_of(replicate=2, shard=2))
    model.set_reshard_after_backward(reshards)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1, fused=True) for net in (model, plain)]
    for step in range(2):
        for micro, route in enumerate([(0, 1), (0, 1, 2), (0, 3)]):  # block 3 comes late, 1 and 2 only early
            if method:
                getattr(model, method)(micro == 2)
            backward_both(model, plain, 3 * step + micro, partial(net_loss, route=route))
            assert (model.stem.weight.grad is None) == (bool(method) and micro < 2)
        assert_same_gradients(model, plain)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("how", ["method", "wrapper", "whole model"])
@on_ranks(2, modes=COLLECTIVE_MODES[:1])
def test_compiled_blocks(rank, how):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if DEVICE == "cuda" else "aot_eager")(graph, inputs)

    torch.compiler.reset()
    model, plain = sharded_pair()
    run = model
    if how == "method":
        for block in model.blocks:
            block.compile(backend=backend, fullgraph=True)
    elif how == "wrapper":
        compiled = {block: torch.compile(block, backend=backend) for block in model.blocks}
        run = partial(model, call=lambda block, x: compiled[block](x))
    else:
        run = torch.compile(model, backend=backend)
    train_both(model, plain, lambda net, step, r: net_loss(run if net is model else net, step, r))
    assert sum("tanh" in graph.code for graph in graphs) == 1  # all blocks and steps share one graph


@pytest.mark.parametrize("explicit", [False, True])
@on_ranks(2, modes=COLLECTIVE_MODES)
def test_only_the_prefetch_window_is_gathered(rank, explicit):
    model, plain = sharded_pair(Net, Block, 8)
    blocks, seen = list(model.blocks), []
    if explicit:
        for index, block in enumerate(blocks):
            block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 4])
            block.set_modules_to_backward_prefetch(blocks[max(index - 3, 0) : index][::-1])
    train_both(model, plain, steps=1)

    def look(*_):
        seen.append([index for index, block in enumerate(blocks) if is_gathered(block)])

    blocks[3].up.register_forward_hook(look)
    blocks[4].up.register_full_backward_pre_hook(look)
    train_both(model, plain, steps=1)
    if explicit:  # across hosts, the farthest is asked for but not yet begun
        assert seen in ([[3, 4, 5, 6], [1, 2, 3, 4]], [[3, 4, 5], [2, 3, 4]])
    else:
        assert seen == [[3, 4], [3, 4]]
    assert not any(map(is_gathered, [*blocks, model]))


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_unshard_and_reshard(rank, async_op):
    model, plain = sharded_pair()
    for _ in range(2):  # before the first forward, and after
        for unit in (*model.blocks, model):
            handle = unit.unshard(async_op)
            assert handle.wait() is None if async_op else handle is None
        for got, want in matched(model, plain):
            assert isinstance(got, nn.Parameter) and not isinstance(got, DTensor)
            assert_close(got, want)
        model.blocks[0].reshard()
        assert isinstance(model.blocks[0].up.weight, DTensor)
        backward_both(model, plain)
        assert_same_gradients(model, plain)
        train_both(model, plain)


@on_ranks(2)
def test_evaluation_between_steps(rank):
    model, plain = sharded_pair()
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert_close(net_loss(model, 9, rank), net_loss(plain, 9, rank))
        assert isinstance(model.head.weight, DTensor)
        train_both(model, plain, steps=1)


class Encoder(Net):
    def encode(self, x):
        return self.blocks[0](self.stem(x))


@on_ranks(2)
def test_a_registered_method(rank):
    model, plain = sharded_pair(Encoder)
    for net in (model, plain):
        shardwise.register_fsdp_forward_method(net, "encode")
    train_both(model, plain, lambda net, step, r: net.encode(random(3, 8, seed=r)).square().mean())
    with pytest.raises(ValueError, match="does not have a method decode"):
        shardwise.register_fsdp_forward_method(model, "decode")


@on_ranks(2)
def test_divide_factor_and_all_reduce_hook(rank):
    model, plain = sharded_pair()
    model.set_gradient_divide_factor(8)
    stream = torch.cuda.Stream() if DEVICE == "cuda" else None
    model.blocks[0].set_all_reduce_hook(lambda reduced: reduced.mul_(3), stream=stream)
    backward_both(model, plain)
    for module, factor in ((plain.stem, 0.25), (plain.head, 0.25), (plain.blocks[0], 3)):
        for parameter in module.parameters():
            parameter.grad *= factor
    assert_same_gradients(model, plain)


class CountingComm:
    def __init__(self, collective):
        self.collective, self.calls, self.allocations = collective, 0, 0

    def allocate(self, size, *, dtype, device):
        self.allocations += 1
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, *op, async_op=False):
        self.calls += 1
        return self.collective(output_tensor, input_tensor, *op, group=group, async_op=async_op)


@on_ranks(2)
def test_custom_collectives_are_used(rank):
    model, plain = sharded_pair()
    train_both(model, plain, steps=1)
    gather, scatter = CountingComm(dist.all_gather_into_tensor), CountingComm(dist.reduce_scatter_tensor)
    model.blocks[0].set_custom_all_gather(gather)
    model.blocks[1].set_custom_reduce_scatter(scatter)
    train_both(model, plain, steps=2)
    assert (gather.calls, gather.allocations, scatter.calls, scatter.allocations) == (4, 4, 2, 4)


@on_ranks(2)
def test_tuning_methods_change_no_result(rank):
    model, plain = pair(LM)
    shard(model.positions, *model.blocks, model)
    model.positions.set_unshard_in_backward(False)
    model.set_reshard_after_forward(True)
    model.set_is_last_backward(True)
    model.set_force_sum_reduction_for_comms(True)
    model.set_reduce_scatter_unused_params(True)
    model.set_reduce_scatter_max_input_buffers(2)
    model.set_separate_reduce_scatter_group()
    model.set_allocate_memory_from_process_group_for_comm(True)
    model.set_symm_mem_for_comm()
    model.set_post_optim_event(torch.cuda.current_stream().record_event() if DEVICE == "cuda" else None)
    model.set_static_graph(True)
    shardwise.share_comm_ctx([model])
    train_both(model, plain, lm_loss)


@on_ranks(2, modes=ONE_MODE)
def test_a_deleted_model_is_freed(rank):
    model, _ = sharded_pair()
    optimizer = sgd(model)
    net_loss(model, 0, rank).backward()
    net_loss(model, 1, rank)
    alive = weakref.ref(model), weakref.ref(model.blocks[0].up.weight.to_local().untyped_storage())
    del model, optimizer
    gc.collect()
    assert [reference() for reference in alive] == [None, None]
