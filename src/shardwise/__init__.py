"""Train PyTorch models too large for one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwise import optim as optim
    from shardwise.engine.auto import auto_shard as auto_shard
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
    from shardwise.policies import CPUOffloadPolicy as CPUOffloadPolicy
    from shardwise.policies import DataParallelMeshDims as DataParallelMeshDims
    from shardwise.policies import MixedPrecisionPolicy as MixedPrecisionPolicy
    from shardwise.policies import OffloadPolicy as OffloadPolicy

__version__ = "0.1.0"

# Names load on first use, so that the command can answer without importing torch.
_NAMES_BY_MODULE = {
    "engine.auto": ["auto_shard"],
    "engine.module": ["FSDPModule", "UnshardHandle", "register_fsdp_forward_method", "share_comm_ctx"],
    "engine.replication": ["replicate"],
    "engine.sharding": ["fully_shard"],
    "errors": ["RankError", "ShardwiseError"],
    "launcher": ["launch"],
    "optim": ["clip_grad_norm_"],
    "policies": ["CPUOffloadPolicy", "DataParallelMeshDims", "MixedPrecisionPolicy", "OffloadPolicy"],
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SUBPACKAGES = ["optim"]

if not TYPE_CHECKING:
    __all__ = [*_HOMES, *_SUBPACKAGES]

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted(__all__)
