"""Lightning's Trainer. Only the strategy differs from a stock script.

torchrun --nproc-per-node 2 examples/with_lightning.py
"""

import os

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from shardwise.integrations.lightning import ShardwiseStrategy

losses = []


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(2)]
        self.model = nn.Sequential(*blocks)

    def training_step(self, x):
        loss = (self.model(x) - x).square().mean()
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


L.seed_everything(0)
devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
hosts = int(os.environ.get("WORLD_SIZE", 1)) // devices
trainer = L.Trainer(
    strategy=ShardwiseStrategy(),
    devices=devices,
    num_nodes=hosts,
    max_epochs=1,
    gradient_clip_val=1.0,
    default_root_dir="runs/lightning",
)
trainer.fit(Task(), DataLoader(torch.randn(2048, 16), batch_size=32))
trainer.print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}, saved in {trainer.checkpoint_callback.best_model_path}")
