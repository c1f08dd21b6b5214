"""What the user asked for, and the checks that need no heavy import."""

import os
from dataclasses import dataclass
from importlib import util
from pathlib import Path

from shardwise.errors import InputError

DEFAULT_BATCH_SIZE = 8
DEFAULT_SEQUENCE_LENGTH, LONGEST_DEFAULT_LENGTH = 128, 2048
DEFAULT_LORA_RANK = 16
SAVE_EVERY = 500
SETTINGS_FILE, CONFIG_FILE, SUMMARY_FILE, PLOT_FILE = "settings.json", "settings.toml", "summary.json", "loss.svg"
METRICS_FILE, EVALUATIONS_FILE = "metrics.jsonl", "evaluations.jsonl"
MODEL_FOLDER, ADAPTER_FOLDER, CHECKPOINTS_FOLDER, TENSORBOARD_FOLDER = "model", "adapter", "checkpoints", "tensorboard"
_OUTPUTS = (
    *(CONFIG_FILE, SUMMARY_FILE, PLOT_FILE, METRICS_FILE, EVALUATIONS_FILE),
    *(MODEL_FOLDER, ADAPTER_FOLDER, CHECKPOINTS_FOLDER, TENSORBOARD_FOLDER),
)
NO_TEMPLATE = "none"


@dataclass(frozen=True, kw_only=True)
class Request:
    """Each field is a flag. None asks for a default that depends on the job."""

    out: Path
    model: str | None = None

    data: tuple[Path, ...] = ()
    text_column: str | None = None
    prompt_column: tuple[str, ...] = ()
    completion_column: str | None = None
    messages_column: str | None = None
    encoding: str = "utf-8"
    separator: str | None = None
    quotes: bool = True
    chat_template: str | None = None
    bad_records: str = "stop"
    too_long: str = "stop"
    packing: str = "auto"
    sequence_length: int | None = None

    steps: int | None = None
    epochs: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    schedule: str = "constant"
    warmup: float = 0.0
    weight_decay: float = 0.0
    max_gradient_norm: float = 1.0
    precision: str | None = None
    seed: int = 0

    lora: bool | None = None
    lora_rank: int | None = None
    lora_alpha: int | None = None
    lora_targets: tuple[str, ...] = ()

    holdout: float = 0.0
    eval_data: tuple[Path, ...] = ()
    eval_every: int | None = None

    ranks: int | None = None
    device: str | None = None
    tensor_parallel: int = 1
    micro_batch_size: int | None = None
    activation_checkpointing: str = "auto"
    compile: str = "auto"

    save_every: int | None = None
    keep: int = 2
    tensorboard: bool = False
    sample_prompt: str | None = None
    sample_tokens: int = 40

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora or self.lora_rank or self.lora_alpha or self.lora_targets)

    def ranks_or(self, usual: int) -> int:
        return self.ranks or max(usual, self.tensor_parallel)

    def check(self) -> None:
        for path in (*self.data, *self.eval_data):
            if not path.is_file() and not path.is_dir():
                problem = "is not a file or a folder" if path.exists() else "does not exist"
                raise InputError(f"{path} {problem}. Give the path of a file or a folder of data.")
        self._check_out()
        if self.uses_lora and self.lora is False:
            raise InputError("LoRA is turned off, but its rank, alpha or targets are set. Leave out one or the other.")
        if self.uses_lora and self.model is None:
            raise InputError("LoRA adapts a trained model. Name one with --model.")
        if self.uses_lora and self.tensor_parallel > 1:
            raise InputError("LoRA's adapters cannot be split. Leave --tensor-parallel out.")
        if self.eval_every and not (self.holdout or self.eval_data):
            raise InputError("--eval-every has nothing to evaluate on. Add --holdout or --eval-data.")
        if self.uses_lora:
            need_package("peft", "LoRA")
        if self.tensorboard:
            need_package("tensorboard", "--tensorboard", extra="tensorboard")

    def _check_out(self) -> None:
        for name in _OUTPUTS:
            if os.path.lexists(self.out / name) and not (self.out / SETTINGS_FILE).exists():
                raise InputError(f"{self.out / name} would be overwritten. Choose another --out, or remove it.")
        existing = next(folder for folder in (self.out, *self.out.absolute().parents) if os.path.lexists(folder))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"{existing} is not a folder that you can write to. Choose another --out.")


def need_package(name: str, what: str, extra: str = "finetune") -> None:
    if util.find_spec(name) is None:
        raise InputError(f"{what} needs {name}. Install shardwise with its [{extra}] extra.")
