"""An `Accelerator` that shards the models that it prepares."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import accelerate
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise import checkpoint
from shardwise.checkpoint.party import current_party
from shardwise.integrations.models import Sharding, gradient_sync
from shardwise.integrations.optimizers import adopt_optimizer
from shardwise.mesh import default_device_type, job_device_type
from shardwise.optim import clip_grad_norm_
from shardwise.step.adoption import present_form

__all__ = ["Accelerator"]

# By argument, with the variable by which `accelerate launch` asks for the same.
_OTHER_ENGINES = {
    "deepspeed_plugin": "ACCELERATE_USE_DEEPSPEED",
    "deepspeed_plugins": "ACCELERATE_USE_DEEPSPEED",
    "fsdp_plugin": "ACCELERATE_USE_FSDP",
    "megatron_lm_plugin": "ACCELERATE_USE_MEGATRON_LM",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
    "torch_tp_plugin": "ACCELERATE_USE_PARALLELISM_CONFIG",
}
_DDP_OPTIONS_THAT_HOLD = {"find_unused_parameters", "gradient_as_bucket_view", "broadcast_buffers"}


class Accelerator(accelerate.Accelerator):
    """Takes the arguments of Accelerate's class, and `sharding`, a dict of options for `auto_shard`."""

    def __init__(self, *args: Any, sharding: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        refuse_other_engines(given)
        if (job_device_type() if dist.is_initialized() else default_device_type()) == "cpu":
            given["cpu"] = True  # or Accelerate would take each rank for a job of its own
        super().__init__(**given)
        self._start_sharding(Sharding(sharding))

    @classmethod
    def take_over(cls, accelerator: Any, sharding: Sharding) -> None:
        """Turn one that another library has just built into ours."""
        accelerator.__class__ = cls
        accelerator._start_sharding(sharding)

    def _start_sharding(self, sharding: Sharding) -> None:
        self._sharding = sharding
        ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
        if self.num_processes != ranks:
            raise ValueError(
                f"The job has {ranks} ranks, but Accelerate has been set up for {self.num_processes}. On the CPU, pass "
                "use_cpu=True to TrainingArguments, or cpu=True to the first Accelerator or PartialState."
            )
        for is_refused, option, fix in (
            (self.mixed_precision == "fp8", "fp8", "Use bf16."),
            (self.project_configuration.save_on_each_node, "save_on_each_node", "Save to a folder that hosts share."),
            (
                self.state.dynamo_plugin.use_regional_compilation,
                "regional compilation",
                "Call compile() on each block.",
            ),
        ):
            if is_refused:
                raise ValueError(f"shardwise does not support {option}. {fix}")
        if self.ddp_handler is not None:
            usual = vars(accelerate.DistributedDataParallelKwargs())
            asked = {name for name, value in usual.items() if getattr(self.ddp_handler, name) != value}
            if unmet := asked - _DDP_OPTIONS_THAT_HOLD:
                raise ValueError(f"shardwise does not use DDP, so leave {sorted(unmet)} out of its options.")

    def shard(self, model: nn.Module) -> None:
        self._sharding.apply(model, self.device.type, [inner_optimizer(optimizer) for optimizer in self._optimizers])

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        for model in args:
            if isinstance(model, nn.Module):
                self.shard(model)  # first, since an optimizer may be listed before its model
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if not evaluation_mode:
            self.shard(model)
        if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            device_placement = False
        return super().prepare_model(model, device_placement, evaluation_mode=True)  # which leaves out DDP

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        adopt_optimizer(inner_optimizer(optimizer))
        return super().prepare_optimizer(optimizer, device_placement=False)  # its state is with the shards

    def no_sync(self, model: nn.Module) -> Any:
        return gradient_sync(model, False)

    @staticmethod
    def trigger_sync_in_backward(model: nn.Module) -> Any:
        return gradient_sync(model, True)

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        raise NotImplementedError(
            "A rank that has run out still owns shards. Loop over shardwise.join(loader) instead."
        )

    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        parameters = [parameters] if isinstance(parameters, Tensor) else parameters
        return clip_grad_norm_(map(present_form, parameters), max_norm, norm_type)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """All ranks call this. Rank 0 gets whole tensors on the CPU, and the others an empty dict."""
        options = checkpoint.StateDictOptions(full_state_dict=True, cpu_offload=True)
        return checkpoint.get_model_state_dict(model, options=options)

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **others: Any) -> Any:
        """All ranks call this, with a folder that all hosts share."""
        if others or not safe_serialization:
            raise ValueError(f"shardwise saves in its own format, so leave out {[*others] or 'safe_serialization'}.")
        state, models, hooks = self._state(), list(self._models), list(self._save_model_state_pre_hook.values())

        def save(_: Any, weights: list[Any], folder: str) -> None:
            for hook in hooks:
                hook(models, weights, folder)
            checkpoint.save(state, checkpoint_id=folder)

        with self._leaving_to("_save_model_state_pre_hook", save):
            folder = super().save_state(output_dir)
        current_party().share(None)  # so that every rank's file is there
        return folder

    def load_state(self, input_dir: str | None = None, load_kwargs: dict | None = None, **others: Any) -> None:
        """All ranks call this. Their number may differ from the one that saved."""
        is_strict = others.pop("strict", True)
        if others:
            raise ValueError(f"shardwise loads straight into the shards, so leave out {[*others]}.")
        state, hooks = self._state(), list(self._load_model_state_pre_hook.values())

        def load(_: Any, folder: str) -> None:
            for hook in hooks:
                hook([], folder)  # as under FSDP, hooks do not take over the models
            checkpoint.load(state, checkpoint_id=folder, partial=not is_strict)

        with self._leaving_to("_load_model_state_pre_hook", load):
            super().load_state(input_dir, load_kwargs)

    def _state(self) -> dict[str, Any]:
        kinds = {
            "model": self._models,
            "optimizer": list(map(inner_optimizer, self._optimizers)),
            "scheduler": self._schedulers,
            "custom": self._custom_objects,
        }
        return {f"{kind}_{i}" if i else kind: each for kind, alike in kinds.items() for i, each in enumerate(alike)}

    @contextlib.contextmanager
    def _leaving_to(self, hooks: str, hook: Callable[..., None]) -> Iterator[None]:
        """Accelerate still chooses the folder, and keeps the generators, loaders and scaler. `hook` does the rest."""
        hidden = {"_models": [], "_optimizers": [], "_schedulers": [], "_custom_objects": [], hooks: {0: hook}}
        before = {name: getattr(self, name) for name in hidden}
        self.__dict__.update(hidden)
        try:
            yield
        finally:
            self.__dict__.update(before)


def refuse_other_engines(arguments: Mapping[str, Any]) -> None:
    for argument, variable in _OTHER_ENGINES.items():
        if arguments.get(argument) is not None:
            raise ValueError(f"shardwise takes the place of {argument}, so leave that out. Give options as sharding=.")
        if os.environ.get(variable, "").lower() == "true":
            raise ValueError(
                f"{variable} is set, but shardwise takes the place of that engine. "
                "Start the job with torchrun, or with an Accelerate config for plain multi-GPU training."
            )


def inner_optimizer(optimizer: Any) -> Optimizer:
    return inner_optimizer(optimizer.optimizer) if isinstance(optimizer, AcceleratedOptimizer) else optimizer
