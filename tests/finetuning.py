"""What the tests of `shardwise finetune` share."""

import json
from pathlib import Path

import torch
import transformers

from shardwise.finetune.models import new_model

TEXT = (Path(__file__).parent.parent / "LICENSE").read_text()
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def read_metrics(out, name="metrics.jsonl"):
    return [json.loads(line) for line in (out / name).read_text().splitlines()]


def write_jsonl(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def tiny_config(model_type, **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": None}
    return transformers.AutoConfig.for_model(model_type, **sizes, **options)


def save_tiny_model(folder, model_type, **options):
    """With a tokenizer whose chat template writes "role:\\n", the content and "<|end|>"."""
    tokenizer = new_model([TEXT]).tokenizer
    torch.manual_seed(0)
    config = tiny_config(model_type, vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=0, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
