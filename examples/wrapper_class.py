"""Keep a script that was written for the FullyShardedDataParallel class.

torchrun --nproc-per-node 2 examples/wrapper_class.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise import FullyShardedDataParallel as FSDP
from shardwise.wrapper.wrap import ModuleWrapPolicy

torch.manual_seed(0)
model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 64, dropout=0.0, batch_first=True) for _ in range(2)))
model = FSDP(model, auto_wrap_policy=ModuleWrapPolicy([nn.TransformerEncoderLayer]))
optimizer = shardwise.optim.AdamW(model.parameters(), lr=1e-2)

torch.manual_seed(dist.get_rank())  # each rank has its own batches
losses = []
for _ in range(30):
    x = torch.randn(8, 4, 16, device=next(model.parameters()).device)
    loss = (model(x) + x).square().mean()
    loss.backward()
    model.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"rank {dist.get_rank()}: loss {losses[0]:.3f} to {losses[-1]:.3f}")
