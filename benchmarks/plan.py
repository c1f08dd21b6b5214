"""The planner's peak beside the measured one, for models of well-known shapes on one GPU."""

import gc
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise.engine.blocks import choose_blocks
from shardwise.planning.footprint import measure_footprint
from shardwise.planning.plan import TOLERANCE, Hardware, make_plan
from shardwise.sizes import GIB


def shaped(kind, width, hidden, blocks, heads, groups, vocabulary):
    return transformers.AutoConfig.for_model(
        kind,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )


MODELS = {
    "Llama 3.2 1B": shaped("llama", 2048, 8192, 16, 32, 8, 128256),
    "Qwen2.5 3B": shaped("qwen2", 2048, 11008, 36, 16, 2, 151936),
    "GPT-2 large": transformers.GPT2Config(n_embd=1280, n_layer=36, n_head=20),
}
SETTINGS = [(1024, False), (4096, False), (8192, True)]  # tokens, and activation checkpointing
LENGTH = 1024


def blank(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def measured_peak(config, tokens, recomputes):
    gc.collect()
    model = blank(config)
    for block in choose_blocks(model) if recomputes else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    shardwise.auto_shard(model, mp_policy=shardwise.MixedPrecisionPolicy(torch.bfloat16)).to_empty(device="cuda")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().zero_()
    optimizer, ids = shardwise.optim.AdamW(model.parameters()), torch.zeros(tokens // LENGTH, LENGTH).long().cuda()
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        F.cross_entropy(model(input_ids=ids, use_cache=False).logits.float().flatten(0, 1), ids.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    print(f"Target: within {TOLERANCE:.0%}\n\n| Shape | Tokens | Checkpointing | Planned GiB | Measured GiB | Error |")
    print("|---|---:|---|---:|---:|---:|")
    for name, config in MODELS.items():
        footprint = measure_footprint(blank(config), torch.float32, torch.bfloat16)
        for tokens, recomputes in SETTINGS:
            planned = make_plan(footprint, Hardware(1, 1024 * GIB), tokens, checkpoints=recomputes).peak
            found = measured_peak(config, tokens, recomputes)
            figures = f"{planned / GIB:.1f} | {found / GIB:.1f} | {planned / found - 1:+.1%}"
            print(f"| {name} | {tokens:,} | {'on' if recomputes else 'off'} | {figures} |", flush=True)
