"""The planner, and the measurements that it starts from."""

import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st

from shardwise.cli import main
from shardwise.engine.blocks import choose_blocks
from shardwise.errors import InputError
from shardwise.finetune.memory import Fit, choose_fit, fit_on_gpus
from shardwise.finetune.request import Request
from shardwise.host_memory import usable
from shardwise.planning.footprint import measure_footprint
from shardwise.planning.plan import Footprint, Hardware, make_plan
from shardwise.sizes import GIB


def llama(width, blocks):
    block, outside, kept = 12 * width**2, 64000 * width, 46 * width
    parameters = blocks * block + outside
    return Footprint(parameters, parameters, block, outside, blocks * kept, kept, blocks * 2 * width, 32000 * 12)


SMALL, SEVEN, SEVENTY = llama(2048, 16), llama(4096, 32), llama(8192, 85)
models = st.builds(llama, st.sampled_from([512, 2048, 4096, 8192]), st.integers(1, 100))
machines = st.builds(
    Hardware,
    st.sampled_from([1, 2, 3, 8, 12, 64]),
    st.integers(4, 141).map(GIB.__mul__),
    st.sampled_from([1, 4, 8]),
    st.none() | st.integers(8, 2000).map(GIB.__mul__),
)
token_counts = st.integers(1, 100_000)


def plan_or_none(*arguments):
    try:
        return make_plan(*arguments)
    except InputError:
        return None


@pytest.mark.parametrize(
    ("model", "gpus", "tokens", "expected"),
    [
        (SMALL, 1, 8192, (1, False, False)),
        (SMALL, 1, 65536, (1, True, False)),
        (SEVEN, 1, 2048, (1, False, True)),
        (SEVEN, 8, 4096, (8, False, False)),
        (SEVEN, 32, 4096, (8, False, False)),
        (SEVENTY, 32, 8192, (32, True, False)),
        (SEVENTY, 8, 8192, (8, True, True)),
    ],
)
def test_recommendations(model, gpus, tokens, expected):
    plan = make_plan(model, Hardware(gpus, 80 * GIB), tokens)
    assert (plan.shard_ranks, plan.checkpoints_activations, plan.offloaded > 0) == expected
    assert plan.weights + plan.gradients + plan.optimizer_state == pytest.approx(16 * model.parameters / expected[0])


@given(models, machines, token_counts, st.booleans(), st.none() | st.booleans())
def test_a_plan_fits_and_more_memory_never_hurts(model, hardware, tokens, accumulates, checkpoints):
    assume(plan := plan_or_none(model, hardware, tokens, accumulates, checkpoints))
    assert plan.least_peak <= plan.peak - plan.offloaded <= hardware.gpu_room
    assert plan.offloaded * hardware.ranks_on_host <= usable(hardware.host_memory or 1 << 60)
    assert checkpoints in (None, plan.checkpoints_activations)
    assert hardware.gpus % plan.shard_ranks == 0
    roomier = replace(hardware, gpu_memory=2 * hardware.gpu_memory)
    assert make_plan(model, roomier, tokens, accumulates, plan.checkpoints_activations).offloaded <= plan.offloaded


@given(models, machines, token_counts)
def test_what_a_refusal_proposes_does_fit(model, hardware, tokens):
    try:
        make_plan(model, hardware, tokens)
    except InputError as error:
        remedies = str(error).partition("It would fit with")[2].replace(",", "")
        assert remedies
        for count in re.findall(r"(\d+) GPUs", remedies):
            assert make_plan(model, replace(hardware, gpus=int(count)), tokens)
        for count in re.findall(r"(\d+) tokens", remedies):
            assert make_plan(model, hardware, int(count), accumulates=True)


def test_a_refusal_gives_the_figures():
    with pytest.raises(InputError, match=r"needs 1\d\d\.\d GiB.*a host has room for 30\.1 GiB.*4 GPUs.*LoRA"):
        make_plan(SEVEN, Hardware(1, 24 * GIB, host_memory=32 * GIB), 2048)


def tiny(kind):
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 100}
    config = transformers.AutoConfig.for_model(kind, **sizes, **{"intermediate_size": 160} if kind != "gpt2" else {})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def kept_in_a_real_forward(model, tokens):
    block, saved = choose_blocks(model)[1], {}
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.update({tensor.untyped_storage().data_ptr(): tensor}), lambda _: None
    )
    block.register_forward_pre_hook(lambda *_: hooks.__enter__())
    block.register_forward_hook(lambda *_: hooks.__exit__())
    model(input_ids=torch.zeros(8, tokens // 8, dtype=torch.long), use_cache=False)
    return sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in weights)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])
def test_the_dry_run_finds_what_a_real_forward_keeps(kind):
    with torch.device("meta"):
        blank = tiny(kind)
    footprint, real = measure_footprint(blank, torch.float32, torch.float32), tiny(kind)
    assert footprint.parameters == footprint.outside_blocks + 3 * footprint.largest_block == real.num_parameters()
    assert footprint.activations / 3 * 256 == pytest.approx(kept_in_a_real_forward(real, 256), rel=0.03)


def test_a_model_that_cannot_run_dry_gets_a_rough_figure():
    with torch.device("meta"):
        blank = tiny("llama")
    with mock.patch.object(blank, "forward", lambda input_ids, **_: input_ids.sum().item()):
        footprint = measure_footprint(blank, torch.float32, torch.float32)
    assert footprint.activations / 3 * 256 == pytest.approx(kept_in_a_real_forward(tiny("llama"), 256), rel=0.5)


@pytest.mark.parametrize(
    ("model", "gib", "flags", "expected"),
    [
        (SMALL, 80, {}, Fit(8, 1, False, False)),
        (SMALL, 40, {}, Fit(4, 1, False, False)),
        (SMALL, 40, {"micro_batch_size": 8}, Fit(8, 1, True, False)),
        (SEVEN, 80, {}, Fit(8, 1, True, True)),
        (SEVEN, 24, {"activation_checkpointing": "off"}, Fit(1, 1, False, True)),
    ],
)
def test_finetune_follows_the_plan(model, gib, flags, expected):
    assert fit_on_gpus(Request(out=Path(), **flags), model, Hardware(1, gib * GIB), share=8, length=2048) == expected


def test_finetune_plans_for_the_smallest_gpu_present():
    cards = [mock.Mock(total_memory=size * GIB) for size in (80, 40)]
    with mock.patch.multiple(torch.cuda, device_count=cards.__len__, get_device_properties=cards.__getitem__):
        config = transformers.LlamaConfig(num_hidden_layers=24)
        assert choose_fit(Request(out=Path()), config, None, "bf16", "cuda", 2, 1, 128).offloads
        assert not choose_fit(Request(out=Path()), config, None, "bf16", "cuda", 8, 1, 128).offloads


def test_finetune_refuses_what_cannot_fit():
    with pytest.raises(InputError, match="cannot fit"):
        fit_on_gpus(Request(out=Path()), SEVENTY, Hardware(1, 24 * GIB, 1, 64 * GIB), share=8, length=2048)
    huge = transformers.LlamaConfig(hidden_size=1 << 18, intermediate_size=1 << 20, num_hidden_layers=1)
    with pytest.raises(InputError, match=r"cannot fit.* on each host"):
        choose_fit(Request(out=Path()), huge, None, "fp32", "cpu", 2, 4, 128)


def test_the_command_needs_only_a_config(tmp_path, capsys):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    flags = ["plan", "--model", str(tmp_path), "--gpu-memory", "80GB", "--tokens", "4096"]
    assert main([*flags, "--gpus", "16"]) == main(flags) == main([*flags, "--lora"]) == 0
    sixteen, one, adapters = capsys.readouterr().out.split("M parameters")[1:]
    assert "over 8 GPUs, in 2 replicas" in sixteen
    assert re.search(r"Weights +25.1 GiB.*Offload +AutoOffloadPolicy\(\), with", one, re.S)
    assert re.search(r"40M of them trained.*Offload +none", adapters, re.S)
    assert main([*flags, "--host-memory", "16GB"]) == main([*flags, "--gpu-memory", "80"]) == 2
    assert re.search("would fit with 2 GPUs.*with a unit", capsys.readouterr().err, re.S)
