"""The settings that decide a run's result. They are saved with it, and must be the same when it goes on."""

import json
from typing import Any

from shardwise.checkpoint.folders import replacing
from shardwise.checkpoint.shard_file import checksum
from shardwise.errors import InputError
from shardwise.finetune.config_file import as_toml
from shardwise.finetune.data.tokens import Tokens
from shardwise.finetune.job import Job, with_choices_made
from shardwise.finetune.request import CONFIG_FILE, SETTINGS_FILE

# What a run had if its file does not say.
_WHEN_ABSENT = {"schedule": "constant", "warmup": 0, "weight-decay": 0, "max-gradient-norm": 1, "holdout": 0}


def settings_of(job: Job) -> dict[str, Any]:
    """By flag. The ranks, the device and the micro-batches are not among them."""
    request, lora, template = job.request, job.lora, job.source.tokenizer.chat_template
    return {
        "model": job.source.name,
        "data": _described(job.dataset.tokens),
        "steps": job.steps,
        "batch-size": job.batch_size,
        "sequence-length": job.length,
        "learning-rate": job.schedule.peak,
        "precision": job.precision,
        "seed": request.seed,
        "schedule": job.schedule.shape,
        "warmup": job.schedule.warmup,
        "weight-decay": request.weight_decay,
        "max-gradient-norm": request.max_gradient_norm,
        "packing": "on" if job.dataset.training.is_packed else None,
        "chat-template": checksum(template.encode()) if request.chat_template and template else request.chat_template,
        "holdout": request.holdout,
        "eval-data": _described(job.dataset.eval_tokens),
        "lora-rank": lora and lora.rank,
        "lora-alpha": lora and lora.alpha,
        "lora-targets": lora and sorted(lora.targets),
    }


def differences(before: dict[str, Any], now: dict[str, Any], verbs: tuple[str, str] = ("was", "is now")) -> str:
    return "; ".join(
        f"--{flag} {verbs[0]} {before.get(flag)} and {verbs[1]} {new}"
        for flag, new in now.items()
        if before.get(flag) != new
    )


def check_settings(job: Job) -> None:
    if not (path := job.out / SETTINGS_FILE).exists():
        return
    try:
        before = {**_WHEN_ABSENT, **json.loads(path.read_bytes())}
    except (ValueError, TypeError):
        raise InputError(f"{path} does not hold a run's settings. Choose another --out.") from None
    if changes := differences(before, settings_of(job)):
        raise InputError(
            f"{job.out} holds a run with other settings: {changes}. "
            "Give the same ones to resume it, or choose another --out."
        )


def write_settings(job: Job) -> None:
    texts = {SETTINGS_FILE: json.dumps(settings_of(job), indent=2) + "\n", CONFIG_FILE: as_toml(with_choices_made(job))}
    for name, text in texts.items():
        if name == SETTINGS_FILE or not (job.out / name).exists():  # the user may be running from it, with edits
            with replacing(job.out / name) as draft:
                draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def _described(tokens: Tokens | None) -> str | None:
    return f"{tokens.count} tokens with checksum {tokens.digest}" if tokens else None
