"""Tensors and state inside a mapping that cannot be changed: a proxy, or Python 3.15's `frozendict`."""

import builtins
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from models import pair, random
from ranks import ONE_MODE, on_ranks
from test_step_replay import plain_script, run_script, update
from torch import nn
from torch.testing import assert_close

import shardwise

KINDS = {"proxy": MappingProxyType, "frozendict": getattr(builtins, "frozendict", None)}
pytestmark = pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind])


class Keyed(nn.Linear):
    def forward(self, batch):
        return type(batch)({"y": super().forward(batch["x"])})


@on_ranks(2, modes=ONE_MODE)
def test_inputs_and_outputs_are_cast(rank, kind):
    (model, plain), x = pair(lambda: Keyed(8, 4)), random(3, 8, seed=rank)
    shardwise.fully_shard(model, mp_policy=shardwise.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32))
    output = model(KINDS[kind]({"x": x}))
    assert type(output) is KINDS[kind]
    assert_close(output["y"], plain.bfloat16()({"x": x.bfloat16()})["y"].float(), rtol=0, atol=0)


def test_a_step_is_replayed_with_new_batches(kind):
    def script(world):
        def between(step, number):
            return step(KINDS[kind]({"x": random(6, 8, seed=number)}))["loss"]

        return lambda batch: KINDS[kind]({"loss": update(world, batch["x"])}), between

    step, tiers = run_script(script)
    assert tiers[-1] == 3, step.explain()


def test_a_replay_notices_a_change_to_an_item(kind):
    settings = KINDS[kind]({"loss": SimpleNamespace()})

    def change(world, number):
        settings["loss"].weight = 2.0 if number >= 6 else 1.0

    step, tiers = run_script(plain_script(change, lambda world: settings["loss"].weight))
    assert tiers[5] == tiers[11] == 3, step.explain()
