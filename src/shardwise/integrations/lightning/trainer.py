"""The strategy as Lightning's `Trainer` uses it."""

import functools
import io
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise import _torch
from shardwise import checkpoint as checkpoints
from shardwise.checkpoint.optimizer_state import read_optimizer
from shardwise.checkpoint.party import current_party
from shardwise.containers import find_tensors
from shardwise.engine.claiming import managed_parameters_of
from shardwise.engine.module_calls import call_gathered
from shardwise.engine.unit import unit_of
from shardwise.integrations.checkpoints import Stored
from shardwise.integrations.lightning.common import Common, read_whole_file
from shardwise.integrations.lightning.fabric import FabricStrategy
from shardwise.integrations.lightning.library import fabric, pl
from shardwise.integrations.models import Sharding
from shardwise.integrations.optimizers import adopt_optimizer
from shardwise.optim import clip_grad_norm_


@fabric.strategies.Strategy.register
class ShardwiseStrategy(Common, pl.strategies.ParallelStrategy):
    """Pass it as `strategy` to a `Trainer` or to `Fabric`.

    Args:
        sharding: Options for `auto_shard`.
    """

    model: Any
    optimizers: Any
    is_distributed = True
    _precision = None  # Fabric reads this before it sets `precision`

    def __init__(self, sharding: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._sharding = Sharding(sharding)
        self._converted: Any = None

    def _become_fabrics(self, precision: Any) -> None:
        """Only Fabric sets this. Its strategies have methods of the same names as a Trainer's, that do other things."""
        self.__class__ = FabricStrategy  # type: ignore[assignment]
        self.precision = precision

    precision = property(fset=_become_fabrics)
    set_world_ranks = Common._set_world_ranks
    reduce = Common.all_reduce

    def _make_launcher(self, *arguments: Any) -> Any:
        return pl.strategies.launchers._SubprocessScriptLauncher(*arguments)

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return self._building(self.precision_plugin.tensor_init_context(), empty_init)

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        self.model_to_device()
        if trainer.state.fn == pl.trainer.states.TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self.precision_plugin.clip_grad_by_norm = _clip

    def model_to_device(self) -> None:
        if self.model is not self._converted:
            self._converted = self.precision_plugin.convert_module(self.model)
            if self._layer_sync is not None:
                self._synchronize_batch_norms()
        self._shard(self.model, self.precision_plugin)
        fabric.utilities.device_dtype_mixin._update_properties(self.model, device=self.root_device)

    def _synchronize_batch_norms(self) -> None:
        norms = [module for module in self.model.modules() if isinstance(module, _torch.BatchNorm)]
        if all(isinstance(norm, torch.nn.SyncBatchNorm) for norm in norms):
            return
        if any(map(managed_parameters_of, norms)):
            raise ValueError("sync_batchnorm cannot change a sharded model. Convert its layers before sharding it.")
        self._layer_sync.apply(self.model)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            adopt_optimizer(optimizer)
        self.optimizers = self.optimizers  # Lightning wraps each by its class

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().predict_step, args, kwargs)

    def _as_forward(self, step: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        unit = unit_of(self.model)
        return step(*args, **kwargs) if unit is None else call_gathered(unit, step, args, kwargs)

    def teardown(self) -> None:
        """The shards stay on their devices."""
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator):
            part.teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return checkpoints.get_model_state_dict(self.model)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return read_optimizer(self.model, getattr(optimizer, "_optimizer", optimizer), fills=False)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise ValueError("shardwise writes its own checkpoints, so leave out storage_options.")
        rest, optimizers = dict(checkpoint), checkpoint.get("optimizer_states", ())
        state = {"model": rest.pop("state_dict"), **{f"optimizer_{i}": each for i, each in enumerate(optimizers)}}
        if optimizers:
            rest["optimizer_states"] = [{"param_groups": each["param_groups"]} for each in optimizers]
        if (packed := current_party().attempt_on_first(functools.partial(_packed, rest))) is not None:
            state["lightning"] = packed
        checkpoints.save(state, checkpoint_id=self._local_path(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self.model_to_device()  # a Trainer loads before it sets up, but the weights go straight into shards
        if (path := self._local_path(checkpoint_path)).is_file():
            return read_whole_file(path, weights_only)
        stored = self._stored = Stored(path)
        own = checkpoints.get_model_state_dict(self.model)
        state: dict[str, Any] = {
            "model": {key: _blank(own.get(key)) for key in stored.names_under("model")},
            "lightning": None,
        }
        stored.load(state)
        packed = io.BytesIO(state["lightning"].numpy().tobytes())
        rest = torch.load(packed, map_location="cpu", weights_only=weights_only is not False)
        return {**rest, "state_dict": state["model"]}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        options = checkpoints.StateDictOptions(strict=strict)
        checkpoints.set_model_state_dict(self.model, checkpoint["state_dict"], options=options)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for index, (optimizer, saved) in enumerate(zip(self.optimizers, checkpoint["optimizer_states"], strict=False)):
            if "state" in saved:  # from a whole file
                checkpoints.set_optimizer_state_dict(self.model, optimizer, saved)
                continue
            self._stored.load({f"optimizer_{index}": optimizer}, namer=self.model)
            for group, settings in zip(optimizer.param_groups, saved["param_groups"], strict=True):
                group.update(settings, params=group["params"])  # `on_load_checkpoint` may have changed them


def _clip(optimizer: Optimizer, clip_val: float) -> None:
    clip_grad_norm_((parameter for group in optimizer.param_groups for parameter in group["params"]), clip_val)


def _packed(rest: dict[str, Any]) -> Tensor:
    """Hyperparameters and callbacks may hold any object, so they are stored as Lightning would store them."""
    for key, value in rest.items():
        if any(isinstance(tensor, DTensor) for tensor in find_tensors(value)):
            raise checkpoints.CheckpointError(f"'{key}' holds sharded tensors. Put them in the 'state_dict' entry.")
    torch.save(rest, file := io.BytesIO())
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def _blank(own: Any) -> Any:
    """What to load a saved value into. None takes it whole."""
    if not isinstance(own, DTensor):
        return None
    return _torch.wrap(torch.empty_like(_torch.local_of(own), device="cpu"), _torch.spec_of(own))
