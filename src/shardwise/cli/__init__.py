"""The `shardwise` command. Imports torch only once a job has passed the quick checks."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from importlib import util
from pathlib import Path
from typing import Any, NoReturn

from shardwise import __version__
from shardwise.errors import InputError, ShardwiseError
from shardwise.finetune.request import DEFAULT_BATCH_SIZE, DEFAULT_SEQUENCE_LENGTH, KEEP, SAVE_EVERY, Request


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = vars(_parser().parse_args(arguments))
        return options.pop("run")(options)
    except ShardwiseError as error:
        print("shardwise: error:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("\nshardwise: interrupted", file=sys.stderr)
        return 130


def _finetune(options: dict[str, Any]) -> int:
    request = Request(**options)
    request.check_paths()
    _need_transformers("finetune")
    from shardwise.finetune.run import finetune

    return finetune(request)


def _checkpoint(options: dict[str, Any]) -> int:
    if options.get("model") is not None:
        _need_transformers("--model")
    from shardwise.cli import checkpoint

    getattr(checkpoint, options.pop("action"))(**options)
    return 0


def _need_transformers(what: str) -> None:
    if util.find_spec("transformers") is None:
        raise InputError(f"{what} needs transformers. Install shardwise with its [finetune] extra.")


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) < most:
            limit = f" and below {most}" if most < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {least}{limit}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse quotes it
    return parse


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shardwise", description="Train PyTorch models too large for one device.")
    parser.add_argument("--version", action="version", version=f"shardwise {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_finetune(commands)
    _add_checkpoint(commands)
    return parser


def _add_finetune(commands: Any) -> None:
    finetune = _command(commands, "finetune", "fine-tune a Hugging Face causal language model on text")
    finetune.set_defaults(run=_finetune)
    add, count = finetune.add_argument, _number(int, 1)
    add("--out", required=True, type=Path, metavar="DIR", help="where to write the run, or to resume it from")
    add("--model", metavar="NAME_OR_DIR", help="default: a small new model, with no download")
    add("--data", type=Path, metavar="FILE", help="UTF-8 text; default: Python's own help topics")
    add("--ranks", type=count, metavar="N", help="default: one per GPU, or else 2 on the CPU")
    add("--tensor-parallel", type=count, default=1, metavar="N", help="ranks that split each layer; default: 1")
    add("--steps", type=count, metavar="N", help="default: one pass over the text")
    add(
        "--batch-size",
        type=count,
        metavar="N",
        help=f"sequences per step over all ranks; default: {DEFAULT_BATCH_SIZE}",
    )
    add("--sequence-length", type=_number(int, 2), metavar="N", help=f"in tokens; default: {DEFAULT_SEQUENCE_LENGTH}")
    add("--learning-rate", type=_number(float, 0), metavar="X", help="default: 5e-5, or 2e-3 for the new model")
    add("--precision", choices=["fp32", "bf16"], help="to compute in; default: bf16 on GPUs that have it, else fp32")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--compile", choices=["auto", "on", "off"], default="auto", help="the step; default: if the job would gain")
    add("--seed", type=_number(int, 0, 2**32), default=0, metavar="N", help="for the text's order and a new model")
    add("--save-every", type=_number(int, 0), metavar="N", help=f"steps per checkpoint, or 0; default: {SAVE_EVERY}")
    add("--keep", type=count, default=KEEP, metavar="K", help=f"checkpoints to keep; default: {KEEP}")


def _add_checkpoint(commands: Any) -> None:
    checkpoint = _command(commands, "checkpoint", "look at a checkpoint, or turn it into another form")
    checkpoint.set_defaults(run=_checkpoint)
    actions = checkpoint.add_subparsers(required=True, dest="action", metavar="ACTION")

    def action(name: str, summary: str, *paths: str) -> Callable[..., Any]:
        add = _command(actions, name, summary).add_argument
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


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
