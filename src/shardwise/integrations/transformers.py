"""The `Trainer` of transformers, on a sharded model."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import TRAINING_ARGS_NAME

from shardwise import checkpoint
from shardwise.checkpoint.index import INDEX_NAME
from shardwise.checkpoint.model_state import read_model
from shardwise.checkpoint.party import current_party
from shardwise.integrations.accelerate import Accelerator, inner_optimizer, refuse_other_engines
from shardwise.integrations.checkpoints import Stored
from shardwise.integrations.models import Sharding
from shardwise.optim import AdamW
from shardwise.pretrained.saving import save_any_model

__all__ = ["Seq2SeqTrainer", "Trainer"]

# The others work on whole matrices, or on raw memory.
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
_TAKES_ITS_PLACE = "shardwise takes its place, so leave it out. Give options to the Trainer as sharding=."
_NO_DDP = "DDP is not used, so leave it out."
_REFUSED_ARGUMENTS = {
    "fsdp": _TAKES_ITS_PLACE,
    "deepspeed": _TAKES_ITS_PLACE,
    "parallelism_config": _TAKES_ITS_PLACE,
    "ddp_bucket_cap_mb": _NO_DDP,
    "ddp_broadcast_buffers": _NO_DDP,
    "ddp_static_graph": _NO_DDP,
    "auto_find_batch_size": "Ranks could settle on different sizes, so set per_device_train_batch_size.",
    "enable_jit_checkpoint": "Ranks could save at different steps, so use save_steps.",
    "save_on_each_node": "Choose an output_dir that all hosts share.",
}


class Trainer(transformers.Trainer):
    """Takes the arguments of transformers' class, and `sharding`, a dict of options for `auto_shard`.

    List it first among the bases to shard another library's subclass: `class Mine(Trainer, TheirTrainer)`.
    """

    def __init__(self, *args: Any, sharding: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._sharding = Sharding(sharding)
        self._operations_per_item: int | None = None
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        _check(self.args)
        super().create_accelerator_and_postprocess()
        Accelerator.take_over(self.accelerator, self._sharding)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        self.accelerator.shard(model)
        # Kept, since each step would otherwise walk the model to clip, and again to count operations.
        self._parameters, self._operations_per_item = list(model.parameters()), None

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        self._move_model_to_device(self.model, self.args.device)  # some settings keep the Trainer from doing that
        return super()._wrap_model(model, *args, **kwargs)

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        if (name := getattr(args.optim, "value", args.optim)) not in _OPTIMIZERS:
            raise ValueError(f"optim='{name}' does not work on shards. Choose one of {', '.join(_OPTIMIZERS)}.")
        kind, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        return AdamW if kind is torch.optim.AdamW else kind, options

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return self.accelerator.clip_grad_norm_(self._parameters, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self.accelerator.clip_grad_norm_(self._parameters, math.inf) if grad_norm is None else grad_norm

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        if (main := inputs.get(name := getattr(self.model, "main_input_name", "input_ids"))) is None:
            return 0
        if self._operations_per_item is None:
            self._operations_per_item = super().floating_point_ops({name: torch.empty(1)})
        return self._operations_per_item and self._operations_per_item * main.numel()

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("shardwise does not support hyperparameter_search. Start a job for each trial.")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All ranks call this."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        save_any_model(self.model, folder)
        current_party().attempt_on_first(lambda: self._save_companions(folder))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_companions(self, folder: Path) -> None:
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        current_party().share(None)  # so that no rank looks for the checkpoint before rank 0 has completed it

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoint.save(self._training_state(), checkpoint_id=output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The weights come later, with the optimizer's state, so that all is checked before anything changes."""
        if not os.path.isfile(os.path.join(resume_from_checkpoint, INDEX_NAME)):
            raise checkpoint.CheckpointError(
                f"{resume_from_checkpoint} was not saved by shardwise's Trainer, or was with save_only_model, so "
                "training cannot resume from it. To start from its weights, load the model from that folder."
            )

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is not None:
            checkpoint.load(self._training_state(), checkpoint_id=folder)

    def _load_best_model(self) -> None:
        Stored(self.state.best_model_checkpoint).load({"model": self._weights()})

    def _weights(self) -> Any:
        """A PEFT model's frozen base is not saved again."""
        if not hasattr(self.model, "peft_config"):
            return self.model
        return read_model(self.model, None, checkpoint.StateDictOptions(ignore_frozen_params=True))

    def _training_state(self) -> dict[str, Any]:
        optimizer = inner_optimizer(self.optimizer)
        return {"model": self._weights(), "optimizer": optimizer, "scheduler": self.lr_scheduler}


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """As `Trainer`, with `predict_with_generate`."""


def _check(args: Any) -> None:
    for name, fix in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, None):
            raise ValueError(f"{name} is set in the TrainingArguments. {fix}")
    refuse_other_engines({})
    if args.n_gpu > 1:
        raise ValueError(f"Each GPU needs a process. Start the script with torchrun --nproc-per-node {args.n_gpu}.")
    if not args.accelerator_config.even_batches:
        raise ValueError("All ranks must run as many batches, so leave even_batches on.")
    if args.save_only_model and args.load_best_model_at_end:
        raise ValueError("load_best_model_at_end reads the shards, which save_only_model leaves out. Drop one of them.")
