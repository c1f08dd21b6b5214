"""LoRA adapters, which PEFT makes."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from shardwise.errors import InputError
from shardwise.finetune.data.notes import quoted

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: int
    targets: tuple[str, ...]

    def add_to(self, model: Any) -> Any:
        import peft

        targets = ALL_LINEAR if self.targets == (ALL_LINEAR,) else list(self.targets)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=self.rank, lora_alpha=self.alpha, target_modules=targets)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for each layer
            return peft.get_peft_model(model, config)

    def check(self, config: Any) -> None:
        """On a model with no memory. PEFT itself passes over a target that matches nothing, if another matches."""
        if self.targets == (ALL_LINEAR,):
            return
        model = blank_model(config)
        names = [f".{name}" for name, _ in model.named_modules()]
        if strays := [each for each in self.targets if not any(name.endswith(f".{each}") for name in names)]:
            matrices = (name for name, weight in model.named_parameters() if weight.ndim == 2)
            layers = dict.fromkeys(name.split(".")[-2] for name in matrices)
            raise InputError(f"The model has no layer {quoted(strays)}. Choose --lora-targets from {quoted(layers)}.")
        try:
            blank_model(config, self)
        except ValueError:
            raise InputError("PEFT cannot adapt all of --lora-targets. Name linear or embedding layers.") from None


def blank_model(config: Any, lora: Lora | None = None) -> Any:
    """With shapes and no memory."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        return lora.add_to(model) if lora else model
