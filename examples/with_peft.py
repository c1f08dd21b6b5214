"""Train LoRA adapters on a sharded model, generate, and save them alone and merged.

torchrun --nproc-per-node 2 examples/with_peft.py
"""

import peft
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise

# This stands in for a model from Hugging Face, so that nothing is downloaded.
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
base = LlamaForCausalLM(LlamaConfig(vocab_size=32, eos_token_id=None, initializer_range=0.2, **sizes))
shardwise.save_pretrained(shardwise.auto_shard(base), "runs/peft/base")

lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
model = shardwise.from_pretrained("runs/peft/base", prepare=lambda base: peft.get_peft_model(base, lora)).train()
optimizer = shardwise.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)

torch.manual_seed(dist.get_rank())  # each rank has its own batches
losses = []
for _ in range(30):
    counting = (torch.randint(32, (8, 1)) + torch.arange(16)) % 32
    loss = model(input_ids=counting, labels=counting).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

sample = model.generate(input_ids=counting[:1, :2], max_new_tokens=6)[0].tolist()
shardwise.save_pretrained(model, "runs/peft/adapter")
shardwise.save_pretrained(model, "runs/peft/merged", merge=True)
print(f"rank {dist.get_rank()}: loss {losses[0]:.3f} to {losses[-1]:.3f}, counts {sample}")
