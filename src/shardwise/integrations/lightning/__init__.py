"""A strategy for Lightning's `Trainer` and for `Fabric`."""

from shardwise.integrations.lightning.trainer import ShardwiseStrategy

__all__ = ["ShardwiseStrategy"]
