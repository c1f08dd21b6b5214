"""Shard each block and then the whole model, as with FSDP2.

torchrun --nproc-per-node 2 examples/fully_shard.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise

torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(2)]
model = nn.Sequential(*blocks)
for block in blocks:
    shardwise.fully_shard(block)
shardwise.fully_shard(model)
optimizer = shardwise.optim.AdamW(model.parameters(), lr=1e-2)

torch.manual_seed(dist.get_rank())  # each rank has its own batches
losses = []
for _ in range(30):
    x = torch.randn(32, 16, device=next(model.parameters()).device)
    loss = (model(x) - x).square().mean()
    loss.backward()
    shardwise.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"rank {dist.get_rank()}: loss {losses[0]:.3f} to {losses[-1]:.3f}")
