"""What each page's Python samples take for granted, and what must hold after them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as pytorch_checkpoint
import torch.nn.functional as F
from models import build, tokens
from ranks import DEVICE, mesh_of
from torch import nn
from torch.distributed.tensor import DTensor

import shardwise

WIDTH, VOCABULARY = 32, 8


@dataclass(frozen=True)
class Prelude:
    """`names` is called before each sample, so each gets a new model. `holds` gets the names after the last."""

    holds: Callable[[dict], bool]
    names: Callable[[], dict] = dict
    ranks: int = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.ModuleDict({"qkv": nn.Linear(WIDTH, 3 * WIDTH), "out": nn.Linear(WIDTH, WIDTH)})
        self.mlp = nn.ModuleDict({"up": nn.Linear(WIDTH, 2 * WIDTH), "down": nn.Linear(2 * WIDTH, WIDTH)})

    def forward(self, x):
        heads = (part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in self.attention.qkv(x).chunk(3, -1))
        x = x + self.attention.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp.down(self.mlp.up(x).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids)))


def _initialize(module):
    if isinstance(module, nn.Linear | nn.Embedding):
        module.reset_parameters()


def _plain():
    modules = {"torch": torch, "dist": dist, "F": F, "shardwise": shardwise}
    helpers = {"Model": Model, "Block": Block, "initialize": _initialize, "loss_of": lambda out: out.square().mean()}
    batches = [tokens(10 * step + dist.get_rank()) for step in range(3)]
    return {**modules, **helpers, "model": build(Model).to(DEVICE), "batches": batches}


def _with_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {**_plain(), "model": model, "optimizer": optimizer, "scheduler": scheduler}


def _sharded(seed=0):
    return _with_optimizer(shardwise.auto_shard(build(Model, seed=seed)))


def _for_tensor_parallelism():
    return {**_plain(), "mesh": mesh_of(dp=2, tp=2), "tokens": tokens(0), "labels": tokens(1)}


def _for_ranks():
    names = _sharded()
    return {**names, "loader": names["batches"][: 1 + dist.get_rank()]}


def _for_state_dicts():
    other = _sharded(seed=1)
    return {**_sharded(), "other_model": other["model"], "other_optimizer": other["optimizer"]}


def _for_checkpoints():
    pytorch_checkpoint.save({"model": build(Model, seed=1).state_dict()}, checkpoint_id="runs/a/theirs")
    return {**_sharded(), "step": 7}


def _for_the_format():
    names = _sharded()
    shardwise.checkpoint.save({"model": names["model"]}, checkpoint_id="runs/a/checkpoint")
    return names


def _for_hugging_face():
    """A folder that is named as the model is stands in for the download."""
    from finetuning import tiny_config
    from transformers import LlamaForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = LlamaForCausalLM(tiny_config("llama", vocab_size=VOCABULARY, intermediate_size=48))
    shardwise.save_pretrained(shardwise.auto_shard(model), name)
    return {"torch": torch, "shardwise": shardwise, "name": name}


def _is_sharded(names):
    return all(isinstance(weight, DTensor) and not weight.is_meta for weight in names["model"].parameters())


def _head(model):
    return model.head.weight.full_tensor().cpu()


def _has_our_import(names):
    return names["fully_shard"] is shardwise.fully_shard


def _has_converted(names):
    shardwise.checkpoint.load({"model": names["model"]}, checkpoint_id="runs/a/checkpoint")
    return _head(names["model"]).equal(build(Model, seed=1).head.weight)


def _prepares(names):
    return names["accelerator"].prepare(names["model"])(tokens(0)).isfinite().all() and _is_sharded(names)


PRELUDES = {
    "README.md": Prelude(_has_our_import),
    "migration.md": Prelude(_has_our_import),
    "index.md": Prelude(lambda names: max(names["losses"]) < 0.1),
    "sharding.md": Prelude(_is_sharded, _plain),
    "ranks.md": Prelude(lambda names: len(names["results"]) == 4 and names["optimizer"].state, _for_ranks, ranks=4),
    "tensor-parallelism.md": Prelude(lambda names: names["loss"].isfinite(), _for_tensor_parallelism, ranks=4),
    "compile.md": Prelude(_is_sharded, lambda: _with_optimizer(build(Model))),
    "offload.md": Prelude(_is_sharded, _plain),
    "checkpoints.md": Prelude(_has_converted, _for_checkpoints),
    "checkpoint-format.md": Prelude(lambda names: names["weight"].equal(_head(names["model"])), _for_the_format),
    "state-dicts.md": Prelude(lambda names: _head(names["other_model"]).equal(_head(names["model"])), _for_state_dicts),
    "hugging-face.md": Prelude(lambda names: _is_sharded(names) and Path("runs/a/merged").is_dir(), _for_hugging_face),
    "integrations.md": Prelude(_prepares, _plain),
    "wrapper.md": Prelude(lambda names: not names["model"].state_dict()["head.weight"].any(), _plain),
}
