"""Lightning Fabric. Only the strategy differs from a stock script.

torchrun --nproc-per-node 2 examples/with_fabric.py
"""

import os

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from shardwise.integrations.lightning import ShardwiseStrategy

devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
hosts = int(os.environ.get("WORLD_SIZE", 1)) // devices
fabric = L.Fabric(strategy=ShardwiseStrategy(), devices=devices, num_nodes=hosts)
fabric.launch()

torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(2)]
model = nn.Sequential(*blocks)
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-2))

losses = []
for x in fabric.setup_dataloaders(DataLoader(torch.randn(2048, 16), batch_size=32)):
    loss = (model(x) - x).square().mean()
    fabric.backward(loss)
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
fabric.save("runs/fabric", {"model": model, "optimizer": optimizer})
fabric.print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
