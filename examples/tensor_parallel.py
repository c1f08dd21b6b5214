"""Split each layer between pairs of ranks, and shard across the pairs.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise

torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(2)]
model = nn.Sequential(*blocks)
shardwise.auto_shard(model, tensor_parallel=2)
optimizer = shardwise.optim.AdamW(model.parameters(), lr=1e-2)

torch.manual_seed(dist.get_rank() // 2)  # the ranks of a pair work on the same batch
losses = []
for _ in range(30):
    x = torch.randn(32, 16, device=next(model.parameters()).device)
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"rank {dist.get_rank()}: loss {losses[0]:.3f} to {losses[-1]:.3f}")
