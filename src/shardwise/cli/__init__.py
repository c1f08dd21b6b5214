"""The `shardwise` command. Imports torch only once a job has passed the quick checks."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shardwise import __version__
from shardwise.cli import doctor, finetune, plan
from shardwise.cli.parsing import Parser, command
from shardwise.errors import InputError, ShardwiseError
from shardwise.finetune.request import need_package


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = vars(_parser().parse_args(arguments))
        return options.pop("run")(options)
    except ShardwiseError as error:
        print("shardwise: error:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # such as from `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("\nshardwise: interrupted", file=sys.stderr)
        return 130


def _checkpoint(options: dict[str, Any]) -> int:
    if options.get("model") is not None:
        need_package("transformers", "--model")
    from shardwise.cli import checkpoint

    getattr(checkpoint, options.pop("action"))(**options)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="shardwise", description="Train PyTorch models too large for one device.")
    parser.add_argument("--version", action="version", version=f"shardwise {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    finetune.add_to(commands)
    plan.add_to(commands)
    _add_checkpoint(commands)
    doctor.add_to(commands)
    return parser


def _add_checkpoint(commands: Any) -> None:
    checkpoint = command(commands, "checkpoint", "look at a checkpoint, or turn it into another form")
    checkpoint.set_defaults(run=_checkpoint)
    actions = checkpoint.add_subparsers(required=True, dest="action", metavar="ACTION")

    def action(name: str, summary: str, *paths: str) -> Callable[..., Any]:
        add = command(actions, name, summary).add_argument
        for path in paths:
            add(path, type=Path)
        return add

    action("inspect", "list its contents", "folder")
    action("verify", "check all its contents", "folder")
    add = action("export", "write its model's weights to OUT/model.safetensors", "folder", "out")
    add("--key", default="model", help="of the model in the saved dict, or '' for the dict itself; default: model")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as saved")
    add("--model", metavar="NAME_OR_DIR", help="the Hugging Face model it began as, for its config and tokenizer")
    add = action("convert", "turn a checkpoint of torch.distributed.checkpoint into one of ours", "folder", "out")
    add("--unpickle", action="store_true", help="needed: reading that format can run any code that it holds")
