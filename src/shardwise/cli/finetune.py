"""`shardwise finetune`: its flags, and the request that they make."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

from shardwise.cli.parsing import command, number
from shardwise.cli.slurm import join_slurm_step
from shardwise.errors import InputError
from shardwise.finetune.config_file import as_flags
from shardwise.finetune.request import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_LORA_RANK,
    DEFAULT_SEQUENCE_LENGTH,
    SAVE_EVERY,
    Request,
    need_package,
)
from shardwise.finetune.starting import started

_RIVALS = ({"steps", "epochs"}, {"holdout", "eval_data"})
_LORA_SIZES = {"lora_rank", "lora_alpha", "lora_targets"}
_SWITCH = argparse.BooleanOptionalAction
_COUNT, _AUTO = number(int, 1), ["auto", "on", "off"]


def add_to(commands: Any) -> None:
    summary = "fine-tune a Hugging Face causal language model on texts, pairs or conversations"
    usage = "%(prog)s --out DIR [--model NAME_OR_DIR] [--data PATH ...] [options]"
    parser = command(commands, "finetune", summary, usage=usage, argument_default=argparse.SUPPRESS)
    parser.set_defaults(run=partial(_run, parser))
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="where to write the run, or to resume it from")
    add("--model", metavar="NAME_OR_DIR", help="default: a small new model, with no download")
    add("--config", type=Path, metavar="FILE", help="TOML with these flags as keys; flags override it")
    for title, add_group in _GROUPS.items():
        add_group(parser.add_argument_group(title).add_argument)


def request_from(parser: argparse.ArgumentParser, options: dict[str, Any]) -> Request:
    from_file = {}
    if path := options.pop("config", None):
        flags = as_flags(path)
        try:
            from_file = vars(parser.parse_args(flags))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        del from_file["run"]
    overridden = {name for rivals in _RIVALS if rivals & options.keys() for name in rivals}
    overridden |= _LORA_SIZES if options.get("lora") is False else {"lora"} if _LORA_SIZES & options.keys() else set()
    from_file = {name: value for name, value in from_file.items() if name not in overridden}
    options = {name: tuple(v) if isinstance(v, list) else v for name, v in {**from_file, **options}.items()}
    for rivals in _RIVALS:
        if all(options.get(name) for name in rivals):
            parser.error(f"give only one of {' and '.join(sorted('--' + name.replace('_', '-') for name in rivals))}")
    if "out" not in options:
        parser.error("--out is required")
    return Request(**options)


def _run(parser: argparse.ArgumentParser, options: dict[str, Any]) -> int:
    request = request_from(parser, options)
    need_package("transformers", "finetune")
    join_slurm_step()
    if "RANK" not in os.environ:  # ranks that exist already check together
        request.check()
    with started(request) as pool:
        from shardwise.finetune.run import finetune

        return finetune(request, pool)


def _add_data(add: Any) -> None:
    several = {"nargs": "+", "action": "extend"}
    kinds = "text, JSONL, JSON, CSV, TSV or Parquet files, or folders; default: Python's help topics"
    add("--data", type=Path, metavar="PATH", help=kinds, **several)
    add("--text-column", metavar="NAME", help="default for all columns: found by their usual names")
    add("--prompt-column", metavar="NAME", help="several are joined by a blank line", **several)
    add("--completion-column", metavar="NAME", help="what follows the prompt, and is learnt")
    add("--messages-column", metavar="NAME", help="conversations, of which the replies are learnt")
    add("--chat-template", metavar="FILE", help="Jinja, or 'none' to join pairs as they are; default: the model's")
    length = f"in tokens; default: {DEFAULT_SEQUENCE_LENGTH}, or what the longest pair or conversation needs"
    add("--sequence-length", type=number(int, 2, 2**24), metavar="N", help=length)
    add("--too-long", choices=["stop", "cut", "skip"], help="for a pair or conversation; default: stop")
    add("--bad-records", choices=["stop", "skip"], help="default: stop")
    add("--packing", choices=_AUTO, help="several examples in a sequence; default: if the model keeps them apart")
    add("--encoding", type=_encoding, metavar="NAME", help="default: utf-8")
    add("--separator", type=_separator, metavar="X", help="in a table; default: the header's")
    add("--quotes", action=_SWITCH, help="whether quotes enclose a table's cells; default: they do")


def _add_training(add: Any) -> None:
    add("--epochs", type=number(float, 1e-6, 1e6), metavar="X", help="passes over the data; default: 1")
    add("--steps", type=_COUNT, metavar="N", help="in place of --epochs")
    add(
        "--batch-size",
        type=_COUNT,
        metavar="N",
        help=f"sequences per step over all ranks; default: {DEFAULT_BATCH_SIZE}",
    )
    rates = "default: 5e-5, 2e-4 with LoRA, or 2e-3 for the new model"
    add("--learning-rate", type=number(float, 0), metavar="X", help=rates)
    add("--schedule", choices=["constant", "linear", "cosine"], help="of the rate after the warm-up; default: constant")
    add("--warmup", type=number(float, 0), metavar="X", help="steps, or a share of them if below 1; default: 0")
    add("--weight-decay", type=number(float, 0), metavar="X", help="of matrices; default: 0")
    add("--max-gradient-norm", type=number(float, 0), metavar="X", help="to clip to, or 0 not to; default: 1")
    add("--precision", choices=["fp32", "bf16"], help="to compute in; default: bf16 on GPUs that have it, else fp32")
    add("--seed", type=number(int, 0, 2**32), metavar="N", help="for the order, the split and new weights; default: 0")


def _add_lora(add: Any) -> None:
    add("--lora", action=_SWITCH, help="train adapters, and not the model's own weights; the others imply it")
    add("--lora-rank", type=_COUNT, metavar="N", help=f"default: {DEFAULT_LORA_RANK}")
    add("--lora-alpha", type=_COUNT, metavar="N", help="default: twice the rank")
    add("--lora-targets", nargs="+", action="extend", metavar="LAYER", help="such as q_proj; default: all-linear")


def _add_evaluation(add: Any) -> None:
    add("--holdout", type=number(float, 0, 1), metavar="SHARE", help="of the data to evaluate on, such as 0.05")
    add("--eval-data", type=Path, nargs="+", action="extend", metavar="PATH", help="in place of --holdout")
    add("--eval-every", type=_COUNT, metavar="N", help="steps; default: a pass, besides the start and the end")


def _add_hardware(add: Any) -> None:
    add("--ranks", type=_COUNT, metavar="N", help="default: one per GPU, or else 2 on the CPU")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--tensor-parallel", type=_COUNT, metavar="N", help="ranks that split each layer; default: 1")
    add("--micro-batch-size", type=_COUNT, metavar="N", help="sequences that a rank runs at once; default: what fits")
    add("--activation-checkpointing", choices=_AUTO, help="recompute blocks, to save memory; default: auto")
    add("--compile", choices=_AUTO, help="the step; default: if the job would gain")


def _add_output(add: Any) -> None:
    add("--save-every", type=number(int, 0), metavar="N", help=f"steps per checkpoint, or 0; default: {SAVE_EVERY}")
    add("--keep", type=_COUNT, metavar="K", help=f"checkpoints to keep; default: {Request.keep}")
    add("--tensorboard", action=_SWITCH, help="also log to DIR/tensorboard")
    add("--sample-prompt", metavar="TEXT", help="for the closing sample; default: from the data")
    add("--sample-tokens", type=number(int, 0), metavar="N", help=f"its length, or 0; default: {Request.sample_tokens}")


_GROUPS = {
    "data": _add_data,
    "training": _add_training,
    "LoRA": _add_lora,
    "evaluation": _add_evaluation,
    "hardware": _add_hardware,
    "output": _add_output,
}


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding, such as cp1252 or utf-16") from None
    return name


def _separator(text: str) -> str:
    if len(separator := "\t" if text in ("tab", "\\t") else text) != 1 or separator in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one character or 'tab', not {text!r}")
    return separator
