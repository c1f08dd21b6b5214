"""Train PyTorch models too large for one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwise import checkpoint as checkpoint
    from shardwise import optim as optim
    from shardwise import tensor_parallel as tensor_parallel
    from shardwise import wrapper as wrapper
    from shardwise.auto import auto_shard as auto_shard
    from shardwise.engine.joining import join as join
    from shardwise.engine.module import FSDPModule as FSDPModule
    from shardwise.engine.module import UnshardHandle as UnshardHandle
    from shardwise.engine.module import register_fsdp_forward_method as register_fsdp_forward_method
    from shardwise.engine.module import share_comm_ctx as share_comm_ctx
    from shardwise.engine.replication import replicate as replicate
    from shardwise.engine.sharding import fully_shard as fully_shard
    from shardwise.errors import RankError as RankError
    from shardwise.errors import ShardwiseError as ShardwiseError
    from shardwise.launcher import launch as launch
    from shardwise.optim import clip_grad_norm_ as clip_grad_norm_
    from shardwise.policies import AutoOffloadPolicy as AutoOffloadPolicy
    from shardwise.policies import CPUOffloadPolicy as CPUOffloadPolicy
    from shardwise.policies import DataParallelMeshDims as DataParallelMeshDims
    from shardwise.policies import MixedPrecisionPolicy as MixedPrecisionPolicy
    from shardwise.policies import OffloadPolicy as OffloadPolicy
    from shardwise.pretrained import from_pretrained as from_pretrained
    from shardwise.pretrained import save_pretrained as save_pretrained
    from shardwise.step import DataParallel as DataParallel
    from shardwise.step import compile as compile
    from shardwise.tensor_parallel import ColwiseParallel as ColwiseParallel
    from shardwise.tensor_parallel import ParallelStyle as ParallelStyle
    from shardwise.tensor_parallel import PrepareModuleInput as PrepareModuleInput
    from shardwise.tensor_parallel import PrepareModuleInputOutput as PrepareModuleInputOutput
    from shardwise.tensor_parallel import PrepareModuleOutput as PrepareModuleOutput
    from shardwise.tensor_parallel import RowwiseParallel as RowwiseParallel
    from shardwise.tensor_parallel import SequenceParallel as SequenceParallel
    from shardwise.tensor_parallel import input_reshard as input_reshard
    from shardwise.tensor_parallel import loss_parallel as loss_parallel
    from shardwise.tensor_parallel import parallelize_module as parallelize_module
    from shardwise.wrapper import BackwardPrefetch as BackwardPrefetch
    from shardwise.wrapper import CPUOffload as CPUOffload
    from shardwise.wrapper import FullOptimStateDictConfig as FullOptimStateDictConfig
    from shardwise.wrapper import FullStateDictConfig as FullStateDictConfig
    from shardwise.wrapper import FullyShardedDataParallel as FullyShardedDataParallel
    from shardwise.wrapper import LocalOptimStateDictConfig as LocalOptimStateDictConfig
    from shardwise.wrapper import LocalStateDictConfig as LocalStateDictConfig
    from shardwise.wrapper import MixedPrecision as MixedPrecision
    from shardwise.wrapper import OptimStateDictConfig as OptimStateDictConfig
    from shardwise.wrapper import OptimStateKeyType as OptimStateKeyType
    from shardwise.wrapper import ShardedOptimStateDictConfig as ShardedOptimStateDictConfig
    from shardwise.wrapper import ShardedStateDictConfig as ShardedStateDictConfig
    from shardwise.wrapper import ShardingStrategy as ShardingStrategy
    from shardwise.wrapper import StateDictConfig as StateDictConfig
    from shardwise.wrapper import StateDictSettings as StateDictSettings
    from shardwise.wrapper import StateDictType as StateDictType

__version__ = "0.1.0"

# Names load on first use, so that the command can answer without importing torch.
_NAMES_BY_MODULE = {
    "auto": ["auto_shard"],
    "engine.joining": ["join"],
    "engine.module": ["FSDPModule", "UnshardHandle", "register_fsdp_forward_method", "share_comm_ctx"],
    "engine.replication": ["replicate"],
    "engine.sharding": ["fully_shard"],
    "errors": ["RankError", "ShardwiseError"],
    "launcher": ["launch"],
    "optim": ["clip_grad_norm_"],
    "policies": [
        "AutoOffloadPolicy",
        "CPUOffloadPolicy",
        "DataParallelMeshDims",
        "MixedPrecisionPolicy",
        "OffloadPolicy",
    ],
    "pretrained": ["from_pretrained", "save_pretrained"],
    "step": ["DataParallel", "compile"],
    "wrapper": [
        "BackwardPrefetch",
        "CPUOffload",
        "FullOptimStateDictConfig",
        "FullStateDictConfig",
        "FullyShardedDataParallel",
        "LocalOptimStateDictConfig",
        "LocalStateDictConfig",
        "MixedPrecision",
        "OptimStateDictConfig",
        "OptimStateKeyType",
        "ShardedOptimStateDictConfig",
        "ShardedStateDictConfig",
        "ShardingStrategy",
        "StateDictConfig",
        "StateDictSettings",
        "StateDictType",
    ],
    "tensor_parallel": [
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
    ],
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SUBPACKAGES = ["checkpoint", "optim", "tensor_parallel", "wrapper"]

if not TYPE_CHECKING:
    # A star import must work without transformers.
    __all__ = [*(name for name, home in _HOMES.items() if home != "pretrained"), *_SUBPACKAGES]

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*_HOMES, *_SUBPACKAGES])
