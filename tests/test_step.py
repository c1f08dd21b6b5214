"""`compile` on several ranks (behaviours STEP)."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import Block, Net, build, net_loss, on_device, random, sharded_pair, split_blocks, tokens
from parity import assert_same_gradients, assert_same_weights, sgd
from ranks import DEVICE, ONE_MODE, line, needs_gpu, on_ranks, rank_environment
from steps import TOP_TIER, with_graphs
from test_auto_shard import tiny_transformer
from torch import nn
from torch.backends.cudnn import flags as cudnn_flags
from torch.distributed import fsdp
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import shardwise
from shardwise import DataParallel
from shardwise.channel import open_channel
from shardwise.checkpoint import StateDictOptions, get_state_dict, set_state_dict
from shardwise.launcher import RankPool
from shardwise.step.operators import OperatorWatch
from shardwise.step.peers import Peers
from shardwise.step.subjects import Subjects
from shardwise.step.tracing import Trace

PLACEMENTS = {"replicate": (Replicate(),), "fully_shard": (Shard(0),)}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "foreach": partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "adam": partial(torch.optim.Adam, lr=0.1, fused=True),
}


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(50, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.second(self.first(x).relu()).sigmoid()


class Reshaping(Small):
    def forward(self, x):
        out = super().forward(x)
        (rows, columns), like = out.shape, {"device": out.device}
        out = out.clone().flatten().unsqueeze(0).squeeze(0).view(rows, columns)
        made = torch.arange(rows, **like)[:, None].repeat(1, columns)
        return out + made + torch.ones(out.shape, **like) + torch.zeros(out.shape, **like)


class Transposing(Small):
    def forward(self, x):
        return super().forward(x.t()).t()


def summed_step(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := (model(batch[0]) - batch[1]).sum()).backward()
    optimizer.step()
    return loss


def compare_with_ddp(rank, mode, optimizer_name, make=Small, batch_dim=0):
    def batch(seed):
        return tuple(random(128, width, seed=seed).movedim(0, batch_dim) for width in (50, 8))

    model, other = on_device(make)
    reference = DistributedDataParallel(other)
    optimizers = [OPTIMIZERS[optimizer_name](net.parameters()) for net in (model, reference)]
    summed_step(model, optimizers[0], batch(0))
    summed_step(reference, optimizers[1], batch(0))
    step = shardwise.compile(parallel_mode=DataParallel(mode, input_batch_dim=batch_dim))(summed_step)
    for number in range(1, 7 if DEVICE == "cuda" else 3):
        mine = batch(10 * number + rank)
        assert_close(step(model, optimizers[0], mine), summed_step(reference, optimizers[1], mine))
        assert_same_weights(model, other)
        shardwise.checkpoint.set_model_state_dict(model, other.state_dict())  # so large a rate magnifies rounding
    assert {parameter.placements for parameter in model.parameters()} == {PLACEMENTS[mode]}
    assert step.tier == TOP_TIER, step.explain()


@pytest.mark.parametrize("parallel", PLACEMENTS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.modes_in_turn
@on_ranks(2)
def test_step_1_to_5_a_compiled_step_matches_ddp(rank, parallel, optimizer):
    compare_with_ddp(rank, parallel, optimizer)


@pytest.mark.parametrize("parallel", PLACEMENTS)
@on_ranks(2, modes=ONE_MODE)
def test_step_6_views_and_new_tensors(rank, parallel):
    compare_with_ddp(rank, parallel, "sgd", Reshaping)


@on_ranks(2, modes=ONE_MODE)
def test_step_7_another_batch_dimension(rank):
    compare_with_ddp(rank, "fully_shard", "adam", Transposing, batch_dim=1)


def mean_step(plain, optimizer, loss_of, replicas=2):
    """What all ranks' steps add up to."""
    optimizer.zero_grad()
    losses = [loss_of(plain, replica) for replica in range(replicas)]
    (sum(losses) / replicas).backward()
    optimizer.step()
    return losses


def squared_step(model, optimizer, x, **arguments):
    optimizer.zero_grad()
    (loss := model(x, **arguments).square().mean()).backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize("kernels", [False, True])
@on_ranks(2, modes=ONE_MODE)
def test_a_llama_with_a_scheduler(rank, kernels):
    model, plain = on_device(tiny_transformer, "llama", {"hidden_size": 32, "intermediate_size": 64})
    model.set_attn_implementation("sdpa")
    optimizers = [torch.optim.AdamW(net.train().parameters(), 1e-3, eps=1e-4) for net in (model, plain)]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20) for optimizer in optimizers]

    optimizer = optimizers[0]

    @shardwise.compile(parallel_mode=DataParallel("fully_shard"), kernels=kernels)
    def step(ids):
        optimizer.zero_grad()
        (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        return loss

    for number in range(20):
        batches = [tokens(10 * number + replica) for replica in range(2)]
        wanted = mean_step(plain, optimizers[1], lambda net, r, ids=batches: net(ids[r], labels=ids[r]).loss)
        assert_close(step(batches[rank]), wanted[rank])
        for scheduler in schedulers:
            scheduler.step()
    assert_same_weights(model, plain)
    assert step.tier == max(TOP_TIER, 1 + kernels), step.explain()


def convolutional():
    stages = (nn.Sequential(nn.Conv2d(n, 24, 3, padding=1, bias=False), nn.BatchNorm2d(24), nn.Tanh()) for n in (3, 24))
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5))


@pytest.mark.parametrize(("parallel", "kernels"), [("replicate", False), ("fully_shard", False), ("fully_shard", True)])
@on_ranks(2, modes=ONE_MODE)
def test_a_convolutional_network_with_batch_norm_and_a_scheduler(rank, parallel, kernels):
    model, other = on_device(convolutional)
    reference = DistributedDataParallel(other, broadcast_buffers=parallel == "replicate")
    optimizers = [torch.optim.SGD(net.parameters(), 0.05, momentum=0.9) for net in (model, other)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]
    step = shardwise.compile(squared_step, parallel_mode=DataParallel(parallel), kernels=kernels)
    with cudnn_flags(enabled=True, allow_tf32=False):
        for number in range(20):
            images = random(4, 3, 6, 6, seed=10 * number + rank)
            assert_close(step(model, optimizers[0], images), squared_step(reference, optimizers[1], images))
            for scheduler in schedulers:
                scheduler.step()
    assert_same_weights(model, other)
    assert_close(dict(model.named_buffers()), dict(other.named_buffers()))
    assert step.tier == max(TOP_TIER, 1 + kernels), step.explain()


def run_both(step, model, plain, optimizers, numbers, route=lambda number, replica: None):
    rank = dist.get_rank()
    for number in numbers:
        wanted = mean_step(plain, optimizers[1], lambda net, r, n=number: net_loss(net, n, r, route=route(n, r)))
        got = step(model, optimizers[0], random(3, 8, seed=100 * number + rank), route=route(number, rank))
        assert_close(got, wanted[rank])
    assert_same_weights(model, plain)


@on_ranks(2)
def test_a_sharded_model_keeps_its_layout_and_ranks_may_differ(rank):
    (model, plain), step = sharded_pair(), shardwise.compile()(squared_step)
    optimizers, before = (sgd(model), sgd(plain)), list(model.parameters())
    run_both(step, model, plain, optimizers, range(6), lambda _, replica: (0, 1, 3) if replica else (2, 1))
    assert step.tier == TOP_TIER, step.explain()
    run_both(step, model, plain, optimizers, range(9), lambda n, replica: (n % 3,) if replica else (2, 1))
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert_same_gradients(model, plain)


@on_ranks(2, modes=ONE_MODE)
def test_one_ranks_print_keeps_all_from_replaying(rank):
    def talkative(model, optimizer, x, route):
        loss = squared_step(model, optimizer, x)
        if rank == 0:
            print(loss.item())
        return loss

    (model, plain), step = sharded_pair(), shardwise.compile(talkative)
    run_both(step, model, plain, (sgd(model), sgd(plain)), range(6))
    assert step.tier == 1
    assert DEVICE == "cpu" or ("another rank" if rank else "print(loss.item())") in step.explain()


@needs_gpu
@pytest.mark.parametrize("failing", [(0,), (0, 1)])
@on_ranks(2, modes=ONE_MODE)
def test_a_capture_that_fails_costs_only_time(rank, failing):
    def awkward(model, optimizer, x, route):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        if rank in failing and torch._C._cuda_isCurrentStreamCapturing():
            loss.item()
        loss.backward()
        optimizer.step()
        return loss

    (model, plain), step = sharded_pair(), shardwise.compile(awkward)
    run_both(step, model, plain, (sgd(model), sgd(plain)), range(7))
    assert step.tier == 1 and ("loss.item()" if rank in failing else "captur") in step.explain(), step.explain()
    assert torch.rand(3, device=DEVICE).isfinite().all()


@needs_gpu
def test_the_process_group_can_end_while_a_graph_lives():
    def job():
        (model, plain), step = sharded_pair(), shardwise.compile(squared_step)
        run_both(step, model, plain, (sgd(model), sgd(plain)), range(5))
        dist.destroy_process_group()
        return step.tier

    with RankPool(2, DEVICE, rank_environment) as pool:
        assert pool.run(job) == [3, 3]


@on_ranks(2, modes=ONE_MODE)
def test_a_checkpoint_is_loaded_between_steps(rank):
    (model, plain), step = sharded_pair(), shardwise.compile(squared_step)
    optimizers = [torch.optim.SGD(net.parameters(), 0.1, momentum=0.9) for net in (model, plain)]
    run_both(step, model, plain, optimizers, range(2))
    weights, state = get_state_dict(plain, optimizers[1], options=StateDictOptions(full_state_dict=True))
    for _ in range(2):
        run_both(step, model, plain, optimizers, range(2, 7))
        assert step.tier == TOP_TIER, step.explain()
        for net, optimizer in zip((model, plain), optimizers, strict=True):
            set_state_dict(net, optimizer, model_state_dict=weights, optim_state_dict=state)


@pytest.mark.parametrize("syncs_each_time", [True, False])
@on_ranks(2, modes=ONE_MODE)
def test_accumulation_and_clipping(rank, syncs_each_time):
    model, plain = on_device(Net)
    optimizers, parameters = (sgd(model), sgd(plain)), list(model.parameters())
    for net in (model, plain):  # gradients that wait from before the first call
        (net_loss(net, 0, rank) if net is model else (net_loss(net, 0, 0) + net_loss(net, 0, 1)) / 2).backward()

    @shardwise.compile(parallel_mode=DataParallel("fully_shard"))
    def step(optimizer, x, is_last):
        model.set_requires_gradient_sync(is_last or syncs_each_time)
        model(x).square().mean().backward()
        if is_last:
            norm = nn.utils.clip_grad_norm_(parameters, 0.1)  # a list from before the model was sharded
            optimizer.step()
            optimizer.zero_grad()
            return norm.full_tensor()

    for number in range(1, 19):
        got = step(optimizers[0], random(3, 8, seed=100 * number + rank), is_last := number % 3 == 0)
        ((net_loss(plain, number, 0) + net_loss(plain, number, 1)) / 2).backward()
        if is_last:
            assert_close(got, nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
            optimizers[1].step()
            optimizers[1].zero_grad()
    assert_same_weights(model, plain)
    assert step.tier == (TOP_TIER if syncs_each_time else 1), step.explain()


class Dropping(Block):
    def __init__(self, on_split=False):
        super().__init__()
        self.inner, self.outer = nn.Dropout(0.5 * on_split), nn.Dropout(0.5)

    def forward(self, x):
        return x + self.outer(self.down(self.inner(self.up(x).tanh())))


@pytest.mark.parametrize("on_split", [False, True])
@on_ranks(2, modes=ONE_MODE)
def test_a_tensor_parallel_model_with_dropout(rank, on_split):
    model = split_blocks(build(Net, partial(Dropping, on_split), 2).to(DEVICE), line())
    eager, step, results = copy.deepcopy(model), shardwise.compile(squared_step), []
    for net, run in ((model, step), (eager, squared_step)):
        torch.manual_seed(1 + rank)
        optimizer = sgd(net)
        results.append([run(net, optimizer, random(3, 8)) for _ in range(7)])
    assert_close(*results)
    assert step.tier == (1 if on_split else TOP_TIER), step.explain()


@on_ranks(2, modes=ONE_MODE)
def test_models_under_pytorchs_own_engines_are_not_captured(rank):
    for distribute in (DistributedDataParallel, fsdp.fully_shard):
        (model, plain), step = on_device(Net), shardwise.compile(squared_step)
        model = distribute(model)
        with with_graphs():
            run_both(step, model, plain, (sgd(model), sgd(plain)), range(4))
        assert "PyTorch's own DDP and FSDP" in step.explain()


@on_ranks(2, modes=ONE_MODE)
def test_messages_between_hosts_are_no_obstacle_to_a_graph(rank):
    channel, tensor = open_channel([dist.group.WORLD], torch.device("cpu"), "gloo"), torch.ones(2)
    with OperatorWatch(trace := Trace(), torch.device("cuda")):
        assert channel.share(rank) == [0, 1] and trace.obstacle is None
        tensor.sum()
    assert "a CPU tensor" in trace.obstacle


@on_ranks(2, modes=ONE_MODE)
def test_votes(rank):
    for subject in (sharded_pair()[0], split_blocks(Net(), line())):
        peers = Peers(Subjects((subject,)))
        assert peers.vote(5, True) == (5, True)
        assert peers.vote(5 + rank, True) == (0, True)
        assert peers.vote(5 * rank, bool(rank)) == (0, False)
        assert [peers.all_captured(mine) for mine in (True, bool(rank), False, True)] == [True, False, False, True]


@on_ranks(2, modes=ONE_MODE)
def test_adopting_keeps_hooks_and_the_optimizers_own_settings(rank):
    (model, plain), calls = on_device(Net), []
    optimizers = [torch.optim.AdamW(net.parameters()) for net in (model, plain)]
    model.head.bias.register_post_accumulate_grad_hook(lambda _: calls.append(1))
    step = shardwise.compile(squared_step, parallel_mode=DataParallel("fully_shard"), graph=False)
    with mock.patch("torch._fused_adamw_", wraps=torch._fused_adamw_) as fused:
        run_both(step, model, plain, optimizers, range(3))
    assert len(calls) == fused.call_count == 3
    assert optimizers[0].state_dict()["param_groups"] == optimizers[1].state_dict()["param_groups"]


@on_ranks(2, modes=ONE_MODE)
def test_bad_arguments_are_refused(rank):
    with pytest.raises(ValueError, match="must be one of"):
        DataParallel("sharded")
    with pytest.raises(TypeError, match="no option"):
        DataParallel("fully_shard", mp_polcy=None)
    with pytest.raises(TypeError, match="by name"):
        shardwise.compile(DataParallel())
    step, model = shardwise.compile(squared_step, parallel_mode=DataParallel()), Net()
    with pytest.raises(ValueError, match="needs an optimizer"):
        step(model, None, random(3, 8))
    with pytest.raises(ValueError, match="holds each of the optimizer's parameters"):
        step(model, sgd(Net()), random(3, 8))
