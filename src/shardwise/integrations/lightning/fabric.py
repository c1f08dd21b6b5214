"""The strategy as `Fabric` uses it."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise import checkpoint
from shardwise.checkpoint.optimizer_state import read_optimizer
from shardwise.checkpoint.stateful import PerRank, is_stateful, model_for
from shardwise.containers import find_tensors
from shardwise.engine.module import register_fsdp_forward_method
from shardwise.integrations.checkpoints import Stored
from shardwise.integrations.lightning.common import STEPS, Common, move_unsharded_parts, read_whole_file
from shardwise.integrations.lightning.library import fabric
from shardwise.integrations.models import gradient_sync
from shardwise.integrations.optimizers import adopt_optimizer
from shardwise.optim import clip_grad_norm_


class _SyncControl(fabric.strategies.strategy._BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Any:
        return gradient_sync(module, False) if enabled else contextlib.nullcontext()


class FabricStrategy(Common, fabric.strategies.ParallelStrategy):
    """What a `ShardwiseStrategy` turns into when `Fabric` takes it."""

    _backward_sync_control = _SyncControl()

    def _make_launcher(self, *arguments: Any) -> Any:
        return fabric.strategies.launchers._SubprocessScriptLauncher(*arguments)

    def module_init_context(self, empty_init: bool | None = None) -> Any:
        return self._building(self.precision.module_init_context(), empty_init)

    def module_to_device(self, module: nn.Module) -> None:
        move_unsharded_parts(module, self.root_device)

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._shard(module, self.precision)
        for step in STEPS:
            if hasattr(module, step):
                register_fsdp_forward_method(module, step)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        adopt_optimizer(optimizer)
        return optimizer

    def clip_gradients_norm(
        self, module: Any, optimizer: Optimizer, max_norm: float, norm_type: float = 2, error_if_nonfinite: bool = True
    ) -> Tensor:
        self.precision.unscale_gradients(optimizer)
        return clip_grad_norm_(self.precision.main_params(optimizer), max_norm, norm_type, error_if_nonfinite)

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        if storage_options is not None:
            raise ValueError("shardwise writes its own checkpoints, so leave out storage_options.")
        kept = dict(state)
        for key, value in state.items() if filter else ():
            if isinstance(value, Optimizer):  # by name, while the model is still beside it
                value = kept[key] = read_optimizer(model_for(value, state), value, fills=False)
            if filter and key in filter:
                if isinstance(value, nn.Module):
                    value = checkpoint.get_model_state_dict(value)
                elif is_stateful(value):
                    value = value.state_dict()
                if isinstance(value, Mapping):
                    kept[key] = {name: item for name, item in value.items() if filter[key](name, item)}
                elif not filter[key](key, value):
                    del kept[key]
        checkpoint.save(kept, checkpoint_id=self._local_path(path))

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if (path := self._local_path(path)).is_file():
            return _load_whole_file(path, state, strict, weights_only)
        if isinstance(state, nn.Module | Optimizer):
            raise ValueError(f"load_raw reads a file, but {path} is not one. For a checkpoint's folder, use load.")
        state, stored = {} if state is None else state, Stored(path)
        others = [key for key in stored.entries if key not in state and stored.is_small(key)]
        present = {key: value for key, value in state.items() if strict or key in stored.entries}
        wanted = {key: value if _loads_in_place(value) else None for key, value in present.items()}
        stored.load(loaded := {**wanted, **dict.fromkeys(others)}, strict)
        state.update({key: loaded[key] for key in wanted})
        return {key: loaded[key] for key in others}


def _loads_in_place(value: Any) -> bool:
    is_object = is_stateful(value) or isinstance(value, PerRank)
    return is_object or any(isinstance(tensor, DTensor) for tensor in find_tensors(value))


def _load_whole_file(path: Path, state: Any, strict: bool, weights_only: bool | None) -> dict[str, Any]:
    saved, options = read_whole_file(path, weights_only), checkpoint.StateDictOptions(strict=strict)
    if isinstance(state, nn.Module | Optimizer):
        state, saved = {"": state}, {"": saved}
    if strict and (missing := [key for key in state or () if key not in saved]):
        raise checkpoint.CheckpointError(f"{path} lacks {missing}. To load only what it has, pass strict=False.")
    for key, value in [(key, value) for key, value in (state or {}).items() if key in saved]:
        if isinstance(value, nn.Module):
            checkpoint.set_model_state_dict(value, saved.pop(key), options=options)
        elif isinstance(value, Optimizer):
            checkpoint.set_optimizer_state_dict(model_for(value, state), value, saved.pop(key), options=options)
        elif is_stateful(value):
            value.load_state_dict(saved.pop(key))
        else:
            state[key] = saved.pop(key)
    return saved
