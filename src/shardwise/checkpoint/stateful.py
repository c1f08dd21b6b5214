"""The objects that a checkpoint takes in place of their state."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer


class PerRank:
    """State that differs between ranks, such as a position in the data. It loads only on as many ranks.

    `value` is data, which loading replaces, or an object with `state_dict` and `load_state_dict`.
    """

    def __init__(self, value: Any = None) -> None:
        self.value = value


class RandomState(PerRank):
    """This rank's default generators in Python, NumPy and PyTorch."""

    def __init__(self) -> None:
        super().__init__(_Generators())


class _Generators:
    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        return {**state, "cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def model_for(optimizer: Optimizer, state: Mapping[Any, Any]) -> nn.Module:
    """What names the optimizer's parameters: the models beside it in `state`, or else their positions."""
    stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    models = {str(key).replace(".", "_"): value for key, value in state.items() if isinstance(value, nn.Module)}
    together = nn.ModuleDict({f"of_{key}": model for key, model in models.items()})
    for model in (*models.values(), together):
        if set(stepped) <= set(model.parameters()):
            return model
    return nn.ParameterList(stepped)
