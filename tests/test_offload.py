"""Offloaded runs, each compared with a plain model. Without a GPU, the same code runs over a simulated one."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import build, shard
from offloading import BLOCK_BYTES, DEPTH, ROWS, Deep, batch, policy_for, some_gpu
from parity import whole
from ranks import COLLECTIVE_MODES, DEVICE, mesh_of, needs_gpu, on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import AutoOffloadPolicy, CPUOffloadPolicy, ShardwiseError, host_memory
from shardwise.engine.unit import unit_of
from shardwise.offload.gpu import gpu_for
from shardwise.offload.store import Kind
from shardwise.transport.lanes import SideStream

MODE = COLLECTIVE_MODES[:1]
ours = partial(shardwise.optim.AdamW, lr=1e-3)
stock = partial(torch.optim.AdamW, lr=1e-3)


def train(model, optimizer, replicas, steps=range(4), rows=lambda step: ROWS, parts=1, each_step=None, **arguments):
    """`replicas` lists the batches that this model takes: its rank's if it is sharded, and otherwise all."""
    is_sharded, losses = unit_of(model) is not None, []
    for step in steps:
        for part in range(parts):
            for replica in replicas:
                loss = model(batch(step * parts + part, replica, rows(step)), **arguments).square().mean()
                (loss / len(replicas)).backward()
                losses.append(loss.item())
        (shardwise.optim if is_sharded else nn.utils).clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        if each_step:
            each_step(step)
    return losses


def weights_of(model):
    return [whole(parameter).cpu().clone() for parameter in model.parameters()]


def plain_run(make_optimizer=stock, prepare=lambda model: model, replica=None, **options):
    """It is over before the offloaded run starts, so that it takes none of the budget."""
    rank, count = replica or (dist.get_rank(), dist.get_world_size())
    plain = prepare(build(Deep).to(DEVICE))
    losses = train(plain, make_optimizer(plain.parameters()), range(count), **options)
    return losses[rank::count], weights_of(plain)


def offloaded(copies, model=None, **options):
    policy = CPUOffloadPolicy() if copies == "cpu" else policy_for(copies)
    model = model or build(Deep)
    return shard(*model.blocks, model, offload_policy=policy, **options), policy


def kinds_away(model):
    return {kind for kind in Kind if unit_of(model).residence.store.away[kind]}


@pytest.mark.parametrize(
    ("copies", "away"),
    [(6, set()), (3, {Kind.STATE}), (1.1, {Kind.STATE, Kind.GRADIENT}), (0.1, set(Kind)), ("cpu", None)],
)
@on_ranks(1, 2, modes=MODE)
def test_each_budget_gives_the_plain_result_and_spills_only_what_it_must(rank, copies, away):
    expected, seen = plain_run(), []
    with some_gpu() as peak:
        model, policy = offloaded(copies)
        optimizer = ours(model.parameters())
        if away is not None:
            optimizer.register_step_pre_hook(lambda *_: seen.append(kinds_away(model)))
        losses = train(model, optimizer, [rank], each_step=lambda step: step == 1 and peak())
        assert away is None or (peak() <= policy.budget and seen[-1] == away)
        assert_close((losses, weights_of(model)), expected)


@pytest.mark.parametrize("copies", [1.5, "cpu"])
@pytest.mark.parametrize(
    "make",
    [stock, partial(stock, fused=True), partial(torch.optim.SGD, lr=0.1, momentum=0.9)],
    ids=["", "fused", "sgd"],
)
@on_ranks(2, modes=MODE)
def test_stock_optimizers_and_accumulation(rank, make, copies):
    expected = plain_run(make, parts=2, steps=range(3))
    with some_gpu():
        model, _ = offloaded(copies)
        optimizer = make(model.parameters())
        assert_close((train(model, optimizer, [rank], range(3), parts=2), weights_of(model)), expected)
        assert optimizer.param_groups[0]["foreach"] is None


@on_ranks(1, modes=MODE)
def test_a_larger_batch_moves_state_away_and_back(rank):
    factor = 32 if DEVICE == "cuda" else 12  # the simulation counts some activations twice
    rows = {"rows": lambda step: ROWS * (factor if step >= 3 else 1), "steps": range(5)}
    expected, peaks, away = plain_run(**rows), [], []
    with some_gpu() as peak:
        model, policy = offloaded(4.2)
        optimizer = ours(model.parameters())
        model.register_forward_hook(lambda *_: away.append(sum(unit_of(model).residence.store.away)))
        optimizer.register_step_pre_hook(lambda *_: away.append(sum(unit_of(model).residence.store.away)))
        losses = train(model, optimizer, [rank], each_step=lambda _: peaks.append(peak()), **rows)
        after_forward, at_step = away[::2], away[1::2]
        assert after_forward[2] == 0 < after_forward[3]
        assert at_step[4] < after_forward[4] / 2
        assert max(peaks[2:]) <= policy.budget
        assert_close((losses, weights_of(model)), expected)


def with_adapters(model):
    """As LoRA, it trains a small part of each block."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    return model


@pytest.mark.parametrize("copies", [0.1, "cpu"])
@on_ranks(2, modes=MODE)
def test_a_frozen_base_with_recomputation_and_evaluation(rank, copies):
    call = partial(checkpoint, use_reentrant=False)
    expected = plain_run(prepare=with_adapters)
    with some_gpu():
        model, _ = offloaded(copies, with_adapters(build(Deep)))
        evaluate = torch.inference_mode()(lambda step: model(batch(step, rank)))
        losses = train(model, ours(model.parameters()), [rank], each_step=evaluate, call=call)
        assert_close((losses, weights_of(model)), expected)


@pytest.mark.parametrize("copies", [0.5, "cpu"])
@on_ranks(2, modes=MODE)
def test_with_tensor_parallelism(rank, copies):
    expected, grid = plain_run(replica=(0, 1)), mesh_of(dp=1, tp=2)
    plan = {"blocks.*.up": shardwise.ColwiseParallel(), "blocks.*.down": shardwise.RowwiseParallel()}
    with some_gpu():
        policy = CPUOffloadPolicy() if copies == "cpu" else policy_for(copies)
        model = shardwise.parallelize_module(build(Deep), grid["tp"], plan)
        shard(*model.blocks, model, offload_policy=policy, mesh=grid["dp"])
        assert_close((train(model, ours(model.parameters()), [0]), weights_of(model)), expected)


@pytest.mark.parametrize("copies", [0.1, "cpu"])
@on_ranks(2, modes=MODE)
def test_resuming_on_the_meta_device_within_the_budget(rank, copies, tmp_path):
    expected = plain_run()[1]
    with some_gpu():
        model, _ = offloaded(2)
        train(model, optimizer := ours(model.parameters()), [rank], range(2))
        shardwise.checkpoint.async_save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path).result()
    del model, optimizer
    with some_gpu() as peak:
        peak()
        with torch.device("meta"):
            blank = Deep()
        model, policy = offloaded(copies, blank)
        optimizer = ours(model.parameters())
        shardwise.checkpoint.load({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
        assert copies == "cpu" or peak() <= policy.budget
        train(model, optimizer, [rank], range(2, 4))
        assert_close(weights_of(model), expected)


@on_ranks(1, modes=MODE)
def test_a_state_dict_that_is_held_stays_live(rank):
    with some_gpu():
        model, _ = offloaded(2)
        optimizer, held = ours(model.parameters()), model.blocks[-1].state_dict()
        train(model, optimizer, [rank], range(1))
        moment = optimizer.state[model.blocks[-1].up.weight]["exp_avg"].detach()
        train(model, optimizer, [rank], range(1, 4), rows=lambda step: 8 * ROWS)
        assert Kind.WEIGHT in kinds_away(model) or Kind.STATE in kinds_away(model)
        assert torch.equal(whole(held["up.weight"]), whole(model.blocks[-1].up.weight))
        assert torch.equal(whole(moment), whole(optimizer.state[model.blocks[-1].up.weight]["exp_avg"]))
        assert_close(weights_of(copy.deepcopy(model.blocks[0])), weights_of(model.blocks[0]))


@pytest.mark.parametrize("copies", [0.1, "cpu"])
@pytest.mark.parametrize("spoils", ["the loss", "a gradient"])
@on_ranks(2, modes=MODE)
def test_a_nan_skips_the_step_on_all_ranks(rank, copies, spoils):
    with some_gpu():
        model, _ = offloaded(copies)
        train(model, optimizer := ours(model.parameters()), [rank], range(2))
        before, factor = weights_of(model), torch.nan if rank else 1.0
        (model(batch(0, rank)).sum() * (factor if spoils == "the loss" else 1)).backward()
        if spoils == "a gradient":
            model.blocks[-1].up.weight.grad.data.mul_(factor)
        optimizer.step()
        assert_close(weights_of(model), before, rtol=0, atol=0)
        assert {float(state["step"]) for state in optimizer.state.values()} == {2}


@needs_gpu
@pytest.mark.parametrize("copies", [3, 0.1, "cpu"])
@pytest.mark.parametrize("delayed", ["compute", "inward", "outward", "collectives"])
@on_ranks(1, 2, modes=MODE)
def test_results_survive_a_slow_stream(rank, delayed, copies):
    options = {"steps": range(3), "parts": 2}
    expected, run, sleep = plain_run(**options), SideStream.run, partial(torch.cuda._sleep, 1_000_000)

    def run_late(lane, start):
        name = {gpu.inward: "inward", gpu.outward: "outward"}.get(lane, "collectives")
        return run(lane, lambda: (name == delayed and sleep(), start())[1])

    gpu = gpu_for(torch.device("cuda", torch.cuda.current_device()))
    with some_gpu(), mock.patch.object(SideStream, "run", run_late):
        model, _ = offloaded(copies)
        optimizer = ours(model.parameters())
        for block in model.blocks if delayed == "compute" else ():
            block.down.register_forward_pre_hook(lambda *_: sleep())
            block.down.register_full_backward_pre_hook(lambda *_: sleep())
        if delayed == "compute":
            optimizer.register_step_pre_hook(lambda *_: torch.cuda._sleep(50_000_000))
        assert_close((train(model, optimizer, [rank], **options), weights_of(model)), expected)


@needs_gpu
@on_ranks(1, 2, modes=MODE)
def test_spilling_state_changes_no_bit_under_mixed_precision(rank):
    results, precision = [], shardwise.MixedPrecisionPolicy(torch.bfloat16)
    for copies in (None, 0.8):
        with some_gpu():
            model, policy = build(Deep).float(), copies and policy_for(copies)
            shard(*model.blocks, model, mp_policy=precision, offload_policy=policy or shardwise.OffloadPolicy())
            results.append((train(model, optimizer := ours(model.parameters()), [rank]), weights_of(model)))
            assert not copies or kinds_away(model)
        del model, optimizer
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("host_copies", "needs"), [(0.3, "of weights\\)"), (2.5, "of optimizer state")])
@on_ranks(2, modes=MODE)
def test_a_job_that_cannot_fit_is_refused_before_it_has_memory(rank, host_copies, needs):
    total = int(host_copies * DEPTH * BLOCK_BYTES)
    with some_gpu(), mock.patch("shardwise.offload.offloading.host_total", lambda: total):
        with torch.device("meta"):
            model = Deep()
        with pytest.raises(ShardwiseError, match=f"cannot fit in memory.*{needs}.*To make it fit"):
            ours(offloaded("cpu", model)[0].parameters())
        assert all(parameter.is_meta for parameter in model.parameters())


@on_ranks(1, modes=MODE)
def test_a_budget_below_the_activations_is_refused(rank):
    with some_gpu():
        model, _ = offloaded(0.1)
        with pytest.raises(ShardwiseError, match=r"gpu_memory is .* cannot be offloaded"):
            model(batch(0, rank, 32 * ROWS))
        assert model(batch(0, rank)).isfinite().all()


@pytest.mark.parametrize("size", [80, "80", "eighty", 1.5, "-1GB", True])
def test_a_budget_needs_a_unit(size):
    with pytest.raises(ValueError, match="with a unit"):
        AutoOffloadPolicy(size)


def test_budgets_as_people_write_them():
    assert {AutoOffloadPolicy(size).budget for size in ("1.5GB", " 1.5 GiB", "1536m", 3 << 29)} == {3 << 29}


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, folder, names):
    (tmp_path / folder).mkdir()
    files = {names[0]: "9000\n", names[1]: "5000\n", "memory.stat": f"anon 3000\n{names[2]} 2000\n"}
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"2:cpu:/other\n{line}\n")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    assert (host_memory.host_total(), host_memory.host_available()) == (9000, 6000)


@pytest.mark.parametrize("copies", [0.1, "cpu"])
@on_ranks(1, modes=MODE)
def test_a_loaders_forked_workers_leave_the_host_memory_alone(rank, copies):
    expected = plain_run()
    with some_gpu():
        model, _ = offloaded(copies)
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        optimizer, losses = ours(model.parameters()), []
        for steps in (range(2), range(2, 4)):
            alive = iter(loader)
            losses += train(model, optimizer, [rank], steps)
            assert len(list(alive)) == 4
        assert_close((losses, weights_of(model)), expected)
