"""Tensor parallelism: each rank of a group holds a part of a layer's matrix, and all work on the same batch."""

from shardwise.tensor_parallel.loss import loss_parallel
from shardwise.tensor_parallel.parallelize import parallelize_module
from shardwise.tensor_parallel.preparing import PrepareModuleInput, PrepareModuleInputOutput, PrepareModuleOutput
from shardwise.tensor_parallel.resharding import input_reshard
from shardwise.tensor_parallel.styles import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

__all__ = [
    "ColwiseParallel",
    "ParallelStyle",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "RowwiseParallel",
    "SequenceParallel",
    "input_reshard",
    "loss_parallel",
    "parallelize_module",
]
