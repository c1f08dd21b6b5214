"""`auto_shard`."""

import pytest
import torch
from models import LM, Block, Net, build, lm_loss, pair, random, tokens
from parity import ONE_REPLICA, assert_same_weights, train_both
from ranks import ONE_MODE, mesh_of, on_ranks
from torch import nn
from torch.distributed.tensor import Shard

from shardwise import RowwiseParallel, auto_shard, fully_shard
from shardwise.tensor_parallel.plans import choose_plan


def unit_names(model):
    return [name for name, module in model.named_modules() if fully_shard.state(module)]


def tiny_transformer(kind, changes=None):
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    no_special_tokens = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, **{**sizes, **no_special_tokens, "intermediate_size": 24, **(changes or {})}
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize(("kind", "blocks"), [("llama", "model.layers"), ("gpt2", "transformer.h")])
@on_ranks(2)
def test_hugging_face_models_name_their_blocks(rank, kind, blocks):
    model, plain = pair(tiny_transformer, kind)
    assert unit_names(auto_shard(model)) == ["", f"{blocks}.0", f"{blocks}.1"]
    train_both(model, plain, lambda net, step, r: net(ids := tokens(10 * step + r), labels=ids).loss)
    options = {"max_new_tokens": 2 + 3 * rank, "do_sample": False}
    assert torch.equal(model.generate(tokens(rank), **options), plain.generate(tokens(rank), **options))


def text(seed):
    return {"input_ids": tokens(seed), "labels": tokens(seed + 1)}


def pictures(seed):
    return {"pixel_values": random(4, 3, 32, 32, seed=seed).double(), "labels": tokens(seed, 2)[0, :4]}


def speech(seed):
    return {"input_features": random(2, 4, 16, seed=seed), "labels": tokens(seed)}


SMALL = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
WHISPER = {"vocab_size": 8, "d_model": 16, "num_mel_bins": 4, "max_source_positions": 8, "max_target_positions": 16}
WHISPER |= {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")}
WHISPER |= {f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")}
T5 = {"vocab_size": 8, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 5, "output_router_logits": True}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# The class, its config, a batch, and the number of units. ResNet-50 has all its layers, but narrow ones.
FAMILIES = {
    "T5ForConditionalGeneration": ({**T5, "decoder_start_token_id": 0}, text, 5),
    "BertForMaskedLM": ({**SMALL, **NO_DROPOUT}, text, 3),
    "ViTForImageClassification": ({**SMALL, "image_size": 32, "patch_size": 8}, pictures, 3),
    "WhisperForConditionalGeneration": (WHISPER, speech, 5),
    "MixtralForCausalLM": ({**SMALL, **EXPERTS}, text, 3),
    "ResNetForImageClassification": ({"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32]}, pictures, 12),
}


def family_member(name):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**FAMILIES[name][0]))


@pytest.mark.parametrize("name", FAMILIES)
@on_ranks(2)
def test_model_families_train_as_plain_ones(rank, name):
    (_, batch, units), (model, plain) = FAMILIES[name], pair(family_member, name)
    if "ResNet" in name:  # 53 batch norms over so few values would magnify rounding
        model, plain = model.double(), plain.double()
    assert len(unit_names(auto_shard(model))) == units
    train_both(model, plain, lambda net, step, r: net(**batch(10 * step + r)).loss, steps=2)


class Wide(Block):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 300), nn.Linear(300, 8)


def staged():
    return nn.Sequential(nn.Linear(8, 8), *(nn.Sequential(Wide(), nn.Tanh(), Wide()) for _ in range(2)))


@on_ranks(2, modes=ONE_MODE)
def test_plain_models_are_cut_at_their_containers(rank):
    model, plain = pair(staged)
    assert unit_names(auto_shard(model, reshard_after_forward=True)) == ["", "1.0", "1.2", "2.0", "2.2"]
    train_both(model, plain, lambda net, step, r: net(random(3, 8, seed=r)).square().mean() / 9)

    model, plain = pair(LM)  # its blocks are too small to be worth it
    assert unit_names(auto_shard(model)) == [""]
    train_both(model, plain, lm_loss)


def causal_loss(net, step, replica):
    return net(ids := tokens(10 * step + replica), labels=ids).loss


NINE_HEADS = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
ONE_KEY_HEAD = {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("kind", "changes", "split_by_rows"),
    [
        ("llama", NINE_HEADS, "model.layers.0.self_attn.o_proj"),
        ("gpt2", {"hidden_size": 12, "num_attention_heads": 3}, "transformer.h.0.attn.c_proj"),
        ("gpt2", {}, "transformer.h.0.mlp.c_proj"),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 4}, "model.layers.0.self_attn.o_proj"),
        ("gemma2", ONE_KEY_HEAD, "model.embed_tokens"),
        ("phi3", {"pad_token_id": 0}, "model.layers.0.mlp.down_proj"),
        ("apertus", {"num_key_value_heads": 2, "pad_token_id": 0}, "model.layers.0.self_attn.o_proj"),
    ],
)
@on_ranks(2, 4, modes=ONE_MODE)
def test_hugging_face_models_are_split_by_their_plans(rank, kind, changes, split_by_rows):
    model, plain = pair(tiny_transformer, kind, changes)
    auto_shard(model, tensor_parallel=2)
    assert type(model.get_submodule(split_by_rows).forward).__name__ == "RowForward"
    train_both(model, plain, causal_loss, replica=(rank // 2, torch.distributed.get_world_size() // 2))
    options = {"max_new_tokens": 2 + rank // 2, "do_sample": False}
    assert torch.equal(model.generate(tokens(rank // 2), **options), plain.generate(tokens(rank // 2), **options))


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.c, self.wiring = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), wiring

    def forward(self, x):
        return self.wiring(self, x)


WIRINGS = {
    "gated": (lambda m, x: m.c(torch.nn.functional.silu(m.a(x)) * m.b(x)), "CCR"),
    "a chain": (lambda m, x: m.c(m.b(m.a(x).relu()).relu()), "CRG"),
    "features mix": (lambda m, x: m.c(m.b(m.a(x).softmax(-1)).flip(-1)), "GGG"),
    "the hidden value escapes": (lambda m, x: m.b(hidden := m.a(x)) + hidden, "GGG"),
    "a whole value joins": (lambda m, x: m.b(m.a(x) + x), "GGG"),
    "a layer runs twice": (lambda m, x: m.b(m.a(x)) + m.a(x), "GGG"),
    "the data decides": (lambda m, x: m.b(m.a(x)) if x.sum() > 0 else m.a(x), "GGG"),
}


@pytest.mark.parametrize("wiring", WIRINGS)
@on_ranks(2, modes=ONE_MODE)
def test_other_models_get_a_plan_that_is_right_for_their_forward(rank, wiring):
    function, expected = WIRINGS[wiring]
    model, plain = pair(Net, lambda: Wired(function), 2)
    styles = [choose_plan(model)[f"blocks.0.{name}"] for name in "abc"]
    letters = [type(s).__name__[0] if Shard(-1) in (*s.input_layouts, *s.output_layouts) else "G" for s in styles]
    assert "".join(letters) == expected
    train_both(auto_shard(model, tensor_parallel=2), plain, replica=ONE_REPLICA)


def test_layers_whose_weights_are_read_from_outside_stay_whole():
    assert list(choose_plan(nn.Sequential(nn.TransformerEncoderLayer(8, 2), nn.Linear(8, 8)))) == ["1"]


@on_ranks(4, modes=ONE_MODE)
def test_a_tensor_parallel_group_starts_from_its_first_ranks_weights(rank):
    model, plain = build(LM, seed=rank % 2), pair(LM)[1]
    assert_same_weights(auto_shard(model, tensor_parallel=2, mesh=mesh_of(dp=2, tp=2)), plain)
    train_both(model, plain, lm_loss, replica=(rank // 2, 2))


@on_ranks(2, modes=ONE_MODE)
def test_a_model_can_state_its_plan(rank):
    model, plain = pair(Net)
    model.tp_plan = {"blocks.*.up": "colwise", "blocks.*.down": RowwiseParallel()}
    train_both(auto_shard(model, tensor_parallel=2), plain, replica=ONE_REPLICA)
    assert [p.device_mesh.ndim for p in (model.stem.weight, model.blocks[0].up.weight)] == [1, 2]


@on_ranks(2, modes=ONE_MODE)
def test_bad_tensor_parallel_sizes_are_refused(rank):
    for model, options, message in [
        (Net(), {"tensor_parallel": 3}, "do not divide into groups of 3"),
        (Net(), {"tensor_parallel": 0}, "positive number"),
        (Net(), {"tensor_parallel": 2, "mesh": mesh_of(dp=2)}, "needs named dimensions"),
        (nn.LayerNorm(4), {"tensor_parallel": 2}, "no layer to split"),
    ]:
        with pytest.raises(ValueError, match=message):
            auto_shard(model, **options)
