"""Hugging Face models, read straight into shards and written straight from them."""

from shardwise.pretrained.loading import from_pretrained
from shardwise.pretrained.saving import save_pretrained

__all__ = ["from_pretrained", "save_pretrained"]
