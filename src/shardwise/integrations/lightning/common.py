"""What the strategies for `Trainer` and `Fabric` share: ranks, collectives, sharding and paths."""

import atexit
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.channel import job_channel
from shardwise.checkpoint.party import current_party
from shardwise.engine.module import has_forward
from shardwise.integrations.lightning.library import fabric
from shardwise.integrations.models import Sharding
from shardwise.mesh import end_process_group, start_process_group, started_by_torchrun

STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_PLUGINS_THAT_REPLACE_LAYERS = {"BitsandbytesPrecision", "TransformerEnginePrecision", "FSDPPrecision"}


class Common:
    accelerator: Any
    cluster_environment: Any
    parallel_devices: Any
    global_rank: Any
    local_rank: Any
    node_rank: Any
    world_size: Any
    _sharding: Sharding
    _num_nodes = 1

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        self._num_nodes = count

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def checkpoint_io(self) -> Any:
        return fabric.plugins.TorchCheckpointIO()  # which removes old checkpoints

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: Any) -> None:
        raise ValueError(f"shardwise writes its own checkpoints, so leave out the {type(plugin).__name__} plugin.")

    def _set_world_ranks(self) -> None:
        size = self.num_nodes * self.num_processes
        if dist.is_initialized() and dist.get_world_size() != size:
            raise ValueError(
                f"The job has {dist.get_world_size()} ranks, but devices and num_nodes make {size}. Set them to match."
            )
        self.cluster_environment.set_global_rank(self.node_rank * self.num_processes + self.local_rank)
        self.cluster_environment.set_world_size(size)
        fabric.utilities.rank_zero_only.rank = self.global_rank

    def _configure_launcher(self) -> None:
        if not self.cluster_environment.creates_processes_externally and not dist.is_initialized():
            self._launcher = self._make_launcher(self.cluster_environment, self.num_processes, self.num_nodes)

    def _make_launcher(self, *arguments: Any) -> Any:
        raise NotImplementedError

    def setup_environment(self) -> None:
        if (device_type := self.root_device.type) not in ("cpu", "cuda"):
            raise ValueError(f"shardwise does not run on {device_type}. Pass accelerator='cpu' or 'cuda'.")
        fabric.utilities.seed.reset_seed()
        if not dist.is_initialized():
            start_process_group(device_type, **self._rendezvous())
            atexit.register(end_process_group)
        self._set_world_ranks()
        self.accelerator.setup_device(self.root_device)

    def _rendezvous(self) -> dict[str, Any]:
        if started_by_torchrun() or self.world_size == 1:
            return {}
        cluster = self.cluster_environment
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
        return {"rank": self.global_rank, "world_size": self.world_size}

    def barrier(self, name: str | None = None) -> None:
        if dist.is_initialized():
            job_channel("lightning").share_byte(0, f"waiting at Lightning's barrier {name or ''}".strip())

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        box = [obj]
        if dist.is_initialized():
            dist.broadcast_object_list(box, src)
        return box[0]

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        return fabric.utilities.distributed._sync_ddp_if_available(tensor, group, reduce_op=reduce_op)

    @contextlib.contextmanager
    def _building(self, precision_context: Any, is_empty: bool | None) -> Iterator[None]:
        """Not on the GPU, as other strategies do, since the whole model may not fit there."""
        with torch.device("meta") if is_empty else contextlib.nullcontext(), precision_context:
            yield

    def _shard(self, model: nn.Module, precision: Any) -> None:
        if refused := _PLUGINS_THAT_REPLACE_LAYERS & {kind.__name__ for kind in type(precision).__mro__}:
            raise ValueError(f"shardwise does not support {refused.pop()}. Use precision='bf16-mixed'.")
        # A module that optimizes by hand runs backward inside its step, so the step cannot be one forward.
        for root in [model] if getattr(model, "automatic_optimization", True) else _networks_of(model):
            self._sharding.apply(root, self.root_device.type)
            _initialize(root, self.root_device)
        move_unsharded_parts(model, self.root_device)

    def _local_path(self, path: str | os.PathLike) -> Path:
        if "://" in os.fspath(path):
            raise ValueError(f"shardwise cannot reach {path}. Choose a folder that all hosts have mounted.")
        return Path(current_party().share(os.fspath(path))[0])


def move_unsharded_parts(module: nn.Module, device: torch.device) -> None:
    """Such as metrics. Parameters reach the device as shards."""
    if next(module.parameters(), None) is None:
        module.to(device)
    else:
        for child in module.children():
            move_unsharded_parts(child, device)


def read_whole_file(path: Path, weights_only: bool | None) -> Any:
    """A checkpoint from another strategy. It is mapped, so each rank reads only what it copies."""
    options: Any = {"map_location": "cpu", "mmap": True, "weights_only": weights_only is not False}
    return current_party().attempt(lambda: torch.load(path, **options))


def _networks_of(module: nn.Module) -> Iterator[nn.Module]:
    for name, _ in module.named_parameters(recurse=False):
        raise ValueError(
            f"With manual optimization each parameter must be in a submodule that has a forward, but '{name}' of "
            f"{type(module).__name__} is not. Move it into one."
        )
    for child in module.children():
        if next(child.parameters(), None) is not None:
            yield from [child] if has_forward(child) else _networks_of(child)


def _initialize(model: Any, device: torch.device) -> None:
    """A model built on the meta device stays there, for a checkpoint to fill, unless its layers can reset."""

    def are_blank(module: nn.Module) -> list[bool]:
        return [tensor.is_meta for tensor in (*module.parameters(False), *module.buffers(False))]

    blank = [module for module in model.modules() if any(are_blank(module))]
    if blank and all(p.is_meta for p in model.parameters()) and all(hasattr(m, "reset_parameters") for m in blank):
        model.to_empty(device=device)
        for module in blank:
            module.reset_parameters()
