"""A compiled step gives the eager step's results, whatever changes around it."""

import array
import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import logging
import os
import random as python_random
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from models import Block, build, random, tokens
from ranks import DEVICE, cpu_only
from steps import with_graphs
from test_auto_shard import tiny_transformer
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import _compiler
from shardwise.step import loss as step_loss
from shardwise.step.loss import CompiledLoss

SCALE = 1.0


def make_model():
    return nn.Sequential(Block(), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))


def run_script(script, steps=12, make_optimizer=None, **options):
    """Runs `script(world, number, run)` eagerly and compiled, on equal worlds. Gives the step and each call's tier."""
    results = []
    for compiles in (False, True):
        model, tiers = build(make_model).to(DEVICE), []
        optimizer = (make_optimizer or (lambda ps: torch.optim.AdamW(ps, 0.01, eps=1e-3)))(model.parameters())
        world = SimpleNamespace(model=model, optimizer=optimizer, extra=None, scale=1.0, log=[])
        body, between = script(world)
        step, outputs = shardwise.compile(body, **options) if compiles else body, []
        python_random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with with_graphs():
            for number in range(steps):
                outputs.append(between(step, number))  # kept, and compared only at the end
                tiers.append(getattr(step, "tier", None))
        results.append((outputs, model.state_dict(), [p.grad for p in model.parameters()], world.log))
    assert_close(results[1], results[0])
    return step, tiers


def update(world, x, scale=1.0):
    world.optimizer.zero_grad()
    (loss := world.model(x).square().mean() * scale).backward()
    world.optimizer.step()
    return loss


def usual(step, number):
    return step(random(6, 8, seed=number))


def plain_script(change=lambda world, number: None, scale=lambda world: 1.0):
    def script(world):
        def between(step, number):
            change(world, number)
            return usual(step, number)

        return lambda x: update(world, x, scale(world)), between

    return script


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "NAdam"])
def test_a_pure_step_with_dropout_is_replayed_with_no_extra_update(name):
    options = {"momentum": 0.5} if name == "SGD" else {"eps": 0.1}
    step, tiers = run_script(plain_script(), make_optimizer=lambda ps: getattr(torch.optim, name)(ps, **options))
    replays = DEVICE == "cuda" or name != "NAdam"  # on the CPU it reads its step count
    assert tiers[3:] == [3 if replays else 1] * 9, step.explain()


def test_a_scheduler_between_calls_does_not_stop_replays():
    def schedule(world, number):
        world.extra = world.extra or torch.optim.lr_scheduler.ExponentialLR(world.optimizer, 0.7)
        if number:
            world.extra.step()

    step, tiers = run_script(plain_script(schedule))
    assert tiers[4:] == [3] * 8, step.explain()


def test_a_rate_that_is_no_longer_on_the_device_is_watched_again():
    def change(world, number):
        world.optimizer.param_groups[0].update(lr=0.1 / (1 + number // 4), fused=None if number < 6 else False)

    tiers = run_script(plain_script(change), 16, lambda parameters: torch.optim.SGD(parameters, 0.1))[1]
    assert tiers[4] == tiers[11] == 3 and tiers[12] != 3


class Settings:
    scale = 1.0


@functools.cache
def shared_settings():
    return SimpleNamespace()


def set_global(world, value):
    globals()["SCALE"] = value


STATE = {  # how to change a number between calls, and how the step reads it
    "an attribute": (lambda w, v: setattr(w, "scale", v), lambda w: w.scale),
    "a global": (set_global, lambda w: SCALE),
    "a class attribute": (lambda w, v: setattr(Settings, "scale", v), lambda w: Settings().scale),
    "a nested item": (
        lambda w, v: vars(w).setdefault("deep", {"a": [0]})["a"].__setitem__(0, v),
        lambda w: w.deep["a"][0],
    ),
    "a computed name": (lambda w, v: setattr(w, "hidden_1", v), lambda w: getattr(w, f"hidden_{len('a')}")),
    "a computed class attribute": (
        lambda w, v: setattr(Settings, "hidden_1", v),
        lambda w: getattr(Settings, f"hidden_{len('a')}"),
    ),
    "the environment": (lambda w, v: os.environ.update(A_SCALE=str(v)), lambda w: float(os.environ["A_SCALE"])),
    "a new tensor": (
        lambda w, v: v == w.scale or vars(w).update(scale=v, extra=torch.tensor(v, device=DEVICE)),
        lambda w: 1.0 if w.extra is None else w.extra,
    ),
    "a cached object": (lambda w, v: setattr(shared_settings(), "scale", v), lambda w: shared_settings().scale),
    "a dropout rate": (lambda w, v: setattr(w.model[2], "p", v / 4), lambda w: 1.0),
    "the mode": (lambda w, v: w.model.train(v == 1), lambda w: 1.0),
    "a frozen layer": (lambda w, v: w.model[0].requires_grad_(v == 1), lambda w: 1.0),
    "the weight decay": (lambda w, v: w.optimizer.param_groups[0].update(weight_decay=v), lambda w: 1.0),
    "a rate that it reads": (
        lambda w, v: w.optimizer.param_groups[0].update(lr=v / 99),
        lambda w: w.optimizer.param_groups[0]["lr"],
    ),
}


@pytest.mark.parametrize("what", STATE)
def test_state_that_changes_now_and_then(what):
    write, read = STATE[what]
    with mock.patch.dict(os.environ):
        step, tiers = run_script(plain_script(lambda w, number: write(w, 2.0 if 6 <= number < 12 else 1.0), read), 14)
    assert tiers[5] == tiers[11] == 3 and tiers[6] != 3, step.explain()


def test_a_closure_that_the_collector_has_frozen_is_watched():
    held = 1.0

    def write(world, number):
        nonlocal held
        held = 2.0 if number >= 6 else 1.0
        gc.freeze()

    assert run_script(plain_script(write, lambda world: held), 8)[1][5] == 3


def test_a_hook_that_is_added_later_runs():
    def add_hooks(world, number):
        if number == 5:
            world.model[0].register_forward_hook(lambda module, args, output: output * 2)
        if number == 10:
            world.model[3].weight.register_hook(lambda gradient: -gradient)

    assert run_script(plain_script(add_hooks), 15)[1][4::5] == [3, 3, 3]


def test_a_number_that_always_changes_is_named():
    step, tiers = run_script(plain_script(lambda w, number: setattr(w, "scale", 1 + number / 9), lambda w: w.scale))
    assert 3 not in tiers and "keeps changing `world.scale` at" in step.explain(), step.explain()


def test_what_the_garbage_collector_calls_is_no_part_of_the_step():
    with contextlib.ExitStack() as undo:
        gc.callbacks.append(callback := lambda *_: time.perf_counter())
        undo.callback(gc.callbacks.remove, callback)
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(5, 10**6)
        assert run_script(plain_script())[1][-1] == 3


@dataclasses.dataclass
class Batch:
    rows: dict


def test_arguments_that_change():
    def script(world):
        def between(step, number):
            rows = 6 if number % 4 else 4
            return step(Batch({"x": random(rows, 8, seed=number)}), weight=2.0 if number < 18 else number)

        return lambda batch, weight: {"loss": [update(world, batch.rows["x"], weight)]}, between

    step, tiers = run_script(script, 20)
    assert tiers[14:] == [3, 3, 3, 3, 1, 1] and "value of `weight`" in step.explain(), step.explain()


def test_accumulating_over_calls():
    def script(world):
        def body(x, is_last):
            world.model(x).square().mean().backward()
            if is_last:
                norm = shardwise.clip_grad_norm_(world.model.parameters(), 0.1) if DEVICE == "cuda" else None
                world.optimizer.step()
                world.optimizer.zero_grad()
                return norm

        return body, lambda step, number: step(random(6, 8, seed=number), number % 3 == 2)

    step, tiers = run_script(script, 26)
    assert tiers[-6:] == [3] * 6, step.explain()


def test_gradients_that_the_user_keeps_are_not_overwritten():
    def keep(world, number):
        if number in (6, 7):
            gradient = world.model[3].weight.grad
            world.log.append(gradient if number == 6 else gradient.detach())

    assert run_script(plain_script(keep))[1][5] == 3
    assert run_script(plain_script(lambda world, number: number != 6 and keep(world, number)))[1][6] == 3


def test_the_optimizer_may_step_outside():
    def script(world):
        def between(step, number):
            usual(step, number)
            if number == 6:
                world.log.append(world.model[3].weight.grad)
            world.optimizer.step()
            world.optimizer.zero_grad()

        return lambda x: world.model(x).square().mean().backward(), between

    tiers = run_script(script)[1]
    assert tiers[3:7] == [3] * 4 and tiers[-1] == 3


def test_loading_between_calls():
    def load(world, number):
        if number == 2:
            world.extra = copy.deepcopy((world.model.state_dict(), world.optimizer.state_dict()))
        if number == 6:
            world.model.load_state_dict(world.extra[0])
            world.optimizer.load_state_dict(world.extra[1])

    tiers = run_script(plain_script(load))[1]
    assert tiers[5] == tiers[-1] == 3


def count_up(world, x):
    world.scale += 1
    return world.scale


COUNTER, ARRAY = itertools.count(), array.array("d", [1.0])
IMPURE = {  # what the step does besides, and what the explanation quotes
    "item": (lambda w, x: 1 + (x.sum().item() > 0), "x.sum().item()"),
    "tolist": (lambda w, x: x.tolist()[0][0], "x.tolist()"),
    "a branch": (lambda w, x: 2.0 if x.sum() > 0 else 1.0, "if x.sum() > 0"),
    "a mask": (lambda w, x: x[x > 0].mean(), "x[x > 0]"),
    "print": (lambda w, x: print("step") or 1.0, "it calls print"),
    "logging": (lambda w, x: logging.getLogger("test").error("step") or 1.0, ".error("),
    "the clock": (lambda w, x: 1.0 + (time.time() < 0), "time.time"),
    "Python's random": (lambda w, x: python_random.random(), "python_random.random()"),
    "NumPy's random": (lambda w, x: np.random.rand(), "np.random.rand()"),
    "an iterator": (lambda w, x: 1.0 + (next(COUNTER) < 0), "next(COUNTER)"),
    "an array": (lambda w, x: ARRAY[0], "ARRAY[0]"),
    "a counter": (count_up, "world.scale += 1"),
    "a list": (lambda w, x: w.log.append(x.sum()) or 1.0, "w.log.append"),
    "its input": (lambda w, x: x.mul_(2).mean(), "argument `x`"),
    "a seed": (lambda w, x: torch.manual_seed(1) and 1.0, "manual_seed"),
}


@pytest.mark.parametrize("what", IMPURE)
def test_a_step_that_a_replay_would_get_wrong_drops_a_tier_and_says_where(what):
    action, quoted = IMPURE[what]
    step, tiers = run_script(lambda world: (lambda x: update(world, x, action(world, x)), usual))
    assert set(tiers) == {1} and quoted in step.explain() and "test_step_replay.py:" in step.explain(), step.explain()


def test_a_scheduler_inside_the_step_keeps_running():
    def script(world):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(world.optimizer, 0.7)

        def body(x):
            loss = update(world, x)
            scheduler.step()
            return loss

        return body, usual

    assert "scheduler" in run_script(script)[0].explain()


def test_activation_checkpointing_recomputes_the_same_masks():
    def script(world):
        def body(x):
            world.optimizer.zero_grad()
            (loss := checkpoint(world.model[2:], world.model[0](x), use_reentrant=False).square().mean()).backward()
            world.optimizer.step()
            return loss

        return body, usual

    run_script(script, graph=DEVICE == "cuda")


def test_a_tensor_that_no_optimizer_holds_still_gets_its_gradient():
    def script(world):
        stray = torch.ones((), device=DEVICE, requires_grad=True)

        def between(step, number):
            stray.grad = None
            return usual(step, number), stray.grad

        return lambda x: update(world, x, stray), between

    assert "belongs to no model" in run_script(script)[0].explain()


def test_a_forward_alone_keeps_its_graph():
    def script(world):
        return lambda x: world.model(x).sum(), lambda step, number: usual(step, number).backward()

    assert "backward may be still to come" in run_script(script)[0].explain()


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_hugging_face_model_is_replayed(use_cache):
    model, losses = build(tiny_transformer, "llama").to(DEVICE).train(), []
    model.set_attn_implementation("sdpa")

    def train(net, optimizer, ids):
        (loss := net(input_ids=ids, labels=ids, use_cache=use_cache).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    for net, step in ((copy.deepcopy(model), train), (model, shardwise.compile(train))):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        with with_graphs():
            losses.append([step(net, optimizer, tokens(number)) for number in range(8)])
    assert_close(*losses)
    assert step.tier == 3, step.explain()


def test_a_method_can_be_the_step():
    class Trainer:
        def __init__(self, world):
            self.model, self.optimizer, self.calls = world.model, world.optimizer, 0

        @shardwise.compile
        def train(self, x):
            return update(self, x)

    model = build(make_model).to(DEVICE)
    trainer = Trainer(SimpleNamespace(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1)))
    assert trainer.train.tier == 0
    with with_graphs():
        for trainer.calls in range(6):
            usual(trainer.train, trainer.calls)
    assert trainer.train.tier == 3, trainer.train.explain()


def test_compiled_blocks_draw_the_eager_masks_and_follow_changes():
    def change(world, number):
        world.model.train(number != 4)
        if number == 6:
            world.model[0].up.register_forward_hook(lambda module, args, output: output * 2)

    step, tiers = run_script(plain_script(change), 8, kernels=True, graph=False)
    assert tiers == [1, *[2] * 7], step.explain()
    if DEVICE == "cuda":
        step, tiers = run_script(plain_script(change), 14, kernels=True)
        assert tiers[-1] == 3, (tiers, step.explain())


@pytest.mark.parametrize("meddling", ["none", "in place", "a hook"])
def test_the_compiled_loss_reads_logits_from_before_they_were_widened(meddling):
    results, target = [], torch.arange(6, device=DEVICE)
    for mode in (contextlib.nullcontext(), CompiledLoss()):
        low = random(2, 3, 9).bfloat16().requires_grad_()
        with mock.patch("shardwise.step.loss.SMALLEST_NUMEL", 1), mode:
            wide = low.float()
            {"in place": lambda w=wide: w.mul_(2), "a hook": lambda w=wide: w.register_hook(torch.neg)}.get(
                meddling, int
            )()
            with mock.patch(
                "shardwise.step.loss._compiled", return_value=(spy := mock.Mock(wraps=step_loss._compiled()))
            ):
                (value := nn.CrossEntropyLoss(ignore_index=2)(wide.view(-1, 9), target)).backward()
        results.append((value, low.grad))
    assert_close(*results)
    assert spy.call_args.args[0].dtype == (torch.bfloat16 if meddling == "none" else torch.float32)


def test_a_second_backward_rules_out_compiled_blocks():
    def script(world):
        def body(x):
            (slope,) = torch.autograd.grad(world.model(x := x.clone().requires_grad_()).sum(), x, create_graph=True)
            slope.square().sum().backward()

        return body, usual

    assert "create_graph=True" in run_script(script, 3, kernels=True, graph=False)[0].explain()


@cpu_only
def test_the_step_runs_without_a_compiler():
    from torch._inductor import config

    with config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        step, tiers = run_script(plain_script(), 3, kernels=True, graph=False)
    assert tiers == [1] * 3 and "no C++ compiler" in step.explain()


def test_an_error_in_the_step_leaves_the_optimizer_as_it_was():
    model = build(make_model).to(DEVICE)
    world = SimpleNamespace(model=model, optimizer=torch.optim.AdamW(model.parameters()))
    before, step = dict(world.optimizer.param_groups[0]), shardwise.compile(lambda x: update(world, x))
    with mock.patch("torch._fused_adamw_", side_effect=KeyError), with_graphs(), pytest.raises(KeyError):
        usual(step, 0)
    assert world.optimizer.param_groups[0] == before


def test_a_kept_loss_does_not_hold_the_accumulators():
    layer = nn.Linear(2, 2).to(DEVICE)
    address, kept = layer.bias.data_ptr(), layer.bias * 2
    _compiler.renew_accumulator(layer.bias)
    assert (layer.bias * 2).grad_fn.next_functions[0][0] is not kept.grad_fn.next_functions[0][0]
    assert layer.bias.data_ptr() == address
