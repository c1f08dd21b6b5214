"""The Trainer of transformers. Only the import differs from a stock script.

torchrun --nproc-per-node 2 examples/with_trainer.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from shardwise.integrations.transformers import Trainer

config = LlamaConfig(vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
counting = [torch.arange(start, start + 16) % 32 for start in range(256)]
arguments = TrainingArguments(
    "runs/trainer",
    max_steps=30,
    learning_rate=1e-2,
    logging_steps=10,
    save_steps=20,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=[{"input_ids": x, "labels": x} for x in counting])
trainer.train()
trainer.save_model()  # on all ranks; the folder opens in plain transformers

losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
trainer.accelerator.print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
