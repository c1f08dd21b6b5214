"""One step of fine-tuning, written by hand: with FSDP2 under torchrun, or else in one process."""

import os
import sys
from pathlib import Path

import torch
import transformers

folder, text, out = map(Path, sys.argv[1:])
tokens = transformers.AutoTokenizer.from_pretrained(folder)(text.read_text(encoding="utf-8")).input_ids
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
if "RANK" in os.environ:
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    for module in (*model.model.layers, model):
        fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
batch = torch.tensor(tokens[:64]).view(2, 32)
(loss := model(input_ids=batch, labels=batch).loss).backward()
torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
optimizer.step()
out.mkdir(exist_ok=True)
(out / "metrics.jsonl").write_text(f"{loss.item()}\n")
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
