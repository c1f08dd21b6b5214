"""`shardwise plan`: its flags and its report."""

import argparse
from functools import partial
from typing import Any

from shardwise.cli.parsing import command, number
from shardwise.finetune.request import DEFAULT_LORA_RANK, need_package
from shardwise.planning.plan import Footprint, Hardware, Plan, make_plan
from shardwise.sizes import parse_bytes, shown_bytes

DEFAULT_TOKENS = 4096


def add_to(commands: Any) -> None:
    parser = command(commands, "plan", "estimate a model's memory in training, and recommend how to make it fit")
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add_count = partial(add, type=number(int, 1), metavar="N")
    add("--model", required=True, metavar="NAME_OR_DIR", help="a Hugging Face causal language model")
    add_count("--gpus", default=1, help="in the whole job; default: 1")
    add("--gpu-memory", required=True, type=_size, metavar="SIZE", help="of each, such as 80GB")
    add_count("--tokens", default=DEFAULT_TOKENS, help=f"in one forward of one rank; default: {DEFAULT_TOKENS}")
    add_count("--gpus-per-host", default=8, help="default: 8")
    add("--host-memory", type=_size, metavar="SIZE", help="of each host; default: as much as is needed")
    add("--accumulate", action="store_true", help="gradients are kept over several forwards")
    add("--lora", action="store_true", help=f"train adapters of rank {DEFAULT_LORA_RANK}")
    add("--precision", choices=["bf16", "fp32"], default="bf16", help="to compute in; default: bf16")


def _size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _run(options: dict[str, Any]) -> int:
    need_package("transformers", "plan")
    if options["lora"]:
        need_package("peft", "LoRA")
    from shardwise.finetune.lora import ALL_LINEAR, Lora
    from shardwise.finetune.memory import footprint_of
    from shardwise.finetune.models import find_config

    lora = Lora(DEFAULT_LORA_RANK, DEFAULT_LORA_RANK, (ALL_LINEAR,)) if options["lora"] else None
    model = footprint_of(find_config(options["model"]), lora, options["precision"])
    hardware = Hardware(*(options[key] for key in ("gpus", "gpu_memory", "gpus_per_host", "host_memory")))
    print(_report(model, hardware, make_plan(model, hardware, options["tokens"], options["accumulate"])))
    return 0


def _report(model: Footprint, hardware: Hardware, plan: Plan) -> str:
    sizes = {
        "Weights": plan.weights,
        "Gradients": plan.gradients,
        "Optimizer state": plan.optimizer_state,
        "Activations": plan.activations,
        "Logits and loss": plan.loss,
        "Running units": plan.gathered,
        "Most at one time": plan.peak,
        "Room on the GPU": hardware.gpu_room,
        "Peak on the GPU": plan.peak - plan.offloaded,
    }
    replicas = hardware.gpus // plan.shard_ranks
    layout = "one GPU" if hardware.gpus == 1 else f"sharded over {plan.shard_ranks} GPUs"
    offload = "AutoOffloadPolicy(), in case" if plan.needs_offload(hardware) else "none"
    if plan.offloaded:
        offload = f"AutoOffloadPolicy(), with {shown_bytes(plan.offloaded * hardware.ranks_on_host)} on each host"
    advice = {
        "Layout": layout + f", in {replicas} replicas" * (replicas > 1),
        "Activation checkpointing": "on" if plan.checkpoints_activations else "off",
        "Offload": offload,
    }
    lines = [
        f"{model.parameters / 1e6:,.0f}M parameters, {model.trained / 1e6:,.0f}M of them trained",
        "",
        "For each rank",
    ]
    lines += [f"  {name:<18}{shown_bytes(size):>13}" for name, size in sizes.items()]
    return "\n".join([*lines, "", "Recommended", *(f"  {name:<26}{text}" for name, text in advice.items())])
