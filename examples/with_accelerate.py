"""Accelerate. Only the import differs from a stock script.

torchrun --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader

from shardwise.integrations.accelerate import Accelerator

accelerator = Accelerator(gradient_accumulation_steps=2)
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(2)]
model = nn.Sequential(*blocks)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(torch.randn(2048, 16), batch_size=16))

losses = []
for x in loader:
    with accelerator.accumulate(model):
        loss = (model(x) - x).square().mean()
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    losses.append(loss.item())
accelerator.save_state("runs/accelerate")
accelerator.print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
