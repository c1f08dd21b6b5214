"""Save as training goes. Run it again, on any number of ranks, and it resumes.

torchrun --nproc-per-node 2 examples/checkpoints.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise import checkpoint

FOLDER = Path("runs/checkpoints")

torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(2)]
model = nn.Sequential(*blocks)
shardwise.auto_shard(model)
optimizer = shardwise.optim.AdamW(model.parameters(), lr=1e-2)
state = {"model": model, "optimizer": optimizer, "losses": []}
if FOLDER.exists():
    checkpoint.load(state, checkpoint_id=FOLDER)

losses = state["losses"]
for step in range(len(losses), len(losses) + 30):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    x = torch.randn(32, 16, device=next(model.parameters()).device)
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    if len(losses) % 10 == 0:
        checkpoint.save(state, checkpoint_id=FOLDER)
print(f"rank {dist.get_rank()}: loss {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps")
