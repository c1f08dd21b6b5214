"""Optimizer steps and gradient clipping that work directly on each rank's shards."""

from shardwise.optim.adamw import AdamW
from shardwise.optim.clipping import clip_grad_norm_

__all__ = ["AdamW", "clip_grad_norm_"]
