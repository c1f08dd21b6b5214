"""Write the step for one device, and let compile shard and speed it up.

torchrun --nproc-per-node 2 examples/compiled_step.py
"""

import os

import torch
from torch import nn

import shardwise

torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(2)]
model = nn.Sequential(*blocks)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


@shardwise.compile(parallel_mode=shardwise.DataParallel("fully_shard"))
def step(model, optimizer, x):
    optimizer.zero_grad()
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    return loss


torch.manual_seed(rank := int(os.environ.get("RANK", 0)))  # each rank has its own batches
losses = [step(model, optimizer, torch.randn(32, 16)).item() for _ in range(30)]
print(f"rank {rank}: loss {losses[0]:.3f} to {losses[-1]:.3f}\n{step.explain()}")
