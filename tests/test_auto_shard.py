"""`auto_shard`."""

import pytest
import torch
from models import LM, Block, lm_loss, pair, random, tokens
from parity import train_both
from ranks import ONE_MODE, on_ranks
from torch import nn

from shardwise import auto_shard, fully_shard


def unit_names(model):
    return [name for name, module in model.named_modules() if fully_shard.state(module)]


def tiny_transformer(kind):
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    no_special_tokens = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **sizes, **no_special_tokens, intermediate_size=24)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize(("kind", "blocks"), [("llama", "model.layers"), ("gpt2", "transformer.h")])
@on_ranks(2)
def test_hugging_face_models_name_their_blocks(rank, kind, blocks):
    model, plain = pair(tiny_transformer, kind)
    assert unit_names(auto_shard(model)) == ["", f"{blocks}.0", f"{blocks}.1"]
    train_both(model, plain, lambda net, step, r: net(ids := tokens(10 * step + r), labels=ids).loss)
    options = {"max_new_tokens": 2 + 3 * rank, "do_sample": False}
    assert torch.equal(model.generate(tokens(rank), **options), plain.generate(tokens(rank), **options))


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
