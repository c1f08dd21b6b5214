"""Which feature is timed on which models."""

import gc
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.measure import pretend_to_be_one_of
from benchmarks.survey import command, libraries, state, training
from benchmarks.survey.models import MODELS
from benchmarks.survey.timing import Case, Contest, take_turns

FAKE_RANKS = 8


@dataclass(frozen=True)
class Feature:
    contest: Callable  # takes a case, and gives a contest or the outcome of one
    models: tuple
    ranks: int = 2  # on the CPU
    devices: tuple = ("cpu", "cuda")


ON_CPU = {"devices": ("cpu",)}
FEATURES = {
    "fully_shard": Feature(training.fully_shard, tuple(MODELS)),
    "replicate": Feature(training.replicate, ("resnet", "lora", "tiny")),
    "wrapper": Feature(training.wrapper, ("t5", "odd")),
    "tensor-parallel": Feature(training.tensor_parallel, ("vit", "t5")),
    "grid": Feature(training.grid, ("vit",), ranks=4),
    "hybrid": Feature(training.hybrid, ("vit",), ranks=4),
    "compile": Feature(training.compiled, ("vit", "lora")),
    "offload": Feature(training.offload, ("t5", "lora"), devices=("cuda",)),
    "clipping": Feature(training.clipping, ("resnet", "tiny")),
    "accumulation": Feature(training.accumulation, ("experts",)),
    "sharded-dicts": Feature(state.sharded_dicts, ("t5", "tiny"), **ON_CPU),
    "whole-dicts": Feature(state.whole_dicts, ("t5", "tiny"), **ON_CPU),
    "save": Feature(state.save, ("resnet", "tiny"), **ON_CPU),
    "load": Feature(state.load, ("resnet", "tiny"), **ON_CPU),
    "trainer": Feature(libraries.trainer, ("t5",), **ON_CPU),
    "accelerate": Feature(libraries.accelerate, ("vit",), **ON_CPU),
    "lightning": Feature(libraries.lightning, ("resnet",), **ON_CPU),
    "fabric": Feature(libraries.fabric, ("lora",), **ON_CPU),
    "first-step": Feature(command.first_step, ("experts",), ranks=1, **ON_CPU),
}


def measure_rank(feature, model, size, device, folder, seconds):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if device == "cuda":
        pretend_to_be_one_of(FAKE_RANKS)
    gc.collect()  # the last row's models
    torch.compiler.reset()
    torch.cuda.empty_cache()
    contest = FEATURES[feature].contest(Case(model, size, device, folder))
    return take_turns(contest, device, seconds) if isinstance(contest, Contest) else contest
