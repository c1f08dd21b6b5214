"""PEFT adapters on sharded models."""

import json

import pytest
import torch
import transformers
from models import tokens
from parity import assert_same_weights, train_both
from ranks import DEVICE, ONE_MODE, on_ranks
from test_auto_shard import causal_loss
from test_pretrained import PeakMemory, plainly, saved
from torch.testing import assert_close

import shardwise

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADAPTERS = {
    "lora": ("llama", lambda: peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")),
    "dora": ("llama", lambda: peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"], use_dora=True)),
    "transposed": ("gpt2", lambda: peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True, bias="all")),
    "tied head": ("llama", lambda: peft.LoraConfig(r=2, target_modules=["lm_head"])),
    "whole head": ("llama", lambda: peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"])),
    "tokens": ("llama", lambda: peft.LoraConfig(r=2, target_modules=["v_proj"], trainable_token_indices=[1, 5])),
    "experts": ("mixtral", lambda: peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])),
    "ia3": ("llama", lambda: peft.IA3Config(task_type="CAUSAL_LM")),
    "prompt": ("llama", lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")),
}


def adapted_pair(rank, source, config):
    torch.manual_seed(rank)
    model = shardwise.from_pretrained(source, prepare=lambda base: peft.get_peft_model(base, config()))
    torch.manual_seed(0)
    return model.eval(), peft.get_peft_model(plainly(source).cpu(), config()).to(DEVICE).eval()


def assert_same_answers(model, plain):
    with torch.no_grad():
        assert_close(model(input_ids=tokens(7)).logits, plain(input_ids=tokens(7)).logits)


@pytest.mark.parametrize("adapter", ADAPTERS)
@on_ranks(2, modes=ONE_MODE)
def test_adapters_train_save_load_and_merge(rank, adapter, tmp_path):
    kind, config = ADAPTERS[adapter]
    model, plain = adapted_pair(rank, source := saved(kind, tmp_path / "in"), config)
    train_both(model, plain, causal_loss)
    options = {"input_ids": tokens(rank), "max_new_tokens": 2 + rank, "do_sample": False}
    assert torch.equal(model.generate(**options), plain.generate(**options))

    shardwise.save_pretrained(model, out := tmp_path / "adapter")
    plain.save_pretrained(wanted := tmp_path / f"plain{rank}")
    assert_close(peft.load_peft_weights(str(out)), peft.load_peft_weights(str(wanted)))
    assert "FSDP" not in (out / "adapter_config.json").read_text()
    assert_same_answers(peft.PeftModel.from_pretrained(plainly(source), out), plain)
    again = shardwise.from_pretrained(source, prepare=lambda base: peft.PeftModel.from_pretrained(base, out))
    assert_same_answers(again, plain)

    if adapter == "prompt":
        with pytest.raises(ValueError, match="cannot be merged"):
            shardwise.save_pretrained(model, tmp_path / "merged", merge=True)
        return
    shardwise.save_pretrained(model, merged := tmp_path / "merged", merge=True)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())
    assert_same_answers(loaded.to(DEVICE), plain)
    if adapter in ("lora", "tokens", "tied head", "whole head"):
        assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] == ("head" not in adapter)
    assert_same_weights(model, plain)
    assert_same_answers(model, plain)


@on_ranks(2, modes=ONE_MODE)
def test_no_rank_holds_the_whole_model(rank, tmp_path):
    source = saved("llama", tmp_path / "in", changes={"num_hidden_layers": 8, "intermediate_size": 256})
    model, _ = adapted_pair(rank, source, ADAPTERS["lora"][1])
    for merge in (False, True):
        with PeakMemory() as saving:
            shardwise.save_pretrained(model, tmp_path / str(merge), merge=merge, dtype=torch.bfloat16)
        assert 0 < saving.peak < 0.3 * 4 * model.num_parameters()
    assert {t.dtype for t in peft.load_peft_weights(str(tmp_path / "False")).values()} == {torch.bfloat16}
    with pytest.raises(ValueError, match="get_peft_model returns"):
        shardwise.save_pretrained(model.get_base_model(), tmp_path / "base")


@on_ranks(2, modes=ONE_MODE)
def test_rewriting_unread_weights_raises_but_casting_them_works(rank, tmp_path):
    source, config = saved("llama", tmp_path), peft.LoraConfig(r=2, init_lora_weights="pissa")
    with pytest.raises(shardwise.ShardwiseError, match="as PiSSA does"):
        shardwise.from_pretrained(source, prepare=lambda base: peft.get_peft_model(base, config))
    model = shardwise.from_pretrained(source, prepare=lambda base: base.bfloat16())
    assert_same_weights(model, plainly(source).bfloat16())
