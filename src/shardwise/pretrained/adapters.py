"""Saving PEFT models. PEFT's own code selects and merges the weights, in plain copies that hold only what it needs."""

import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from shardwise import _torch
from shardwise.checkpoint.deferred import computed, deferred
from shardwise.checkpoint.names import plain_name
from shardwise.checkpoint.party import Party
from shardwise.checkpoint.values import whole_of
from shardwise.engine.claiming import PARAMETERS_ATTRIBUTE
from shardwise.engine.unit import UNIT_ATTRIBUTE


def adapter_writer(party: Party, model: Any, dtype: torch.dtype | None) -> Callable[[Path], None]:
    """Gathers the adapters' weights for rank 0, which can then write them to a folder with the result."""
    tensors = list(model.state_dict(keep_vars=True).values())
    gathered = {}
    for number in party.share(party.attempt_on_first(lambda: _saved_by_peft(model, tensors)))[0]:
        whole = whole_of(tensors[number])
        if party.rank == 0:
            gathered[id(tensors[number])] = whole.to("cpu", dtype if whole.is_floating_point() else None)
    return lambda folder: _plain_copy(model, lambda t: gathered.get(id(t), _blank(t))).save_pretrained(str(folder))


def with_adapters_merged(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The base model's `state`, with deferred weights in place of each adapted layer's."""
    config = model.active_peft_config
    if not isinstance(model.base_model, BaseTuner) or getattr(config, "layer_replication", None):
        raise ValueError(f"This {type(config).__name__} cannot be merged into its model. Leave merge=True out.")

    @functools.lru_cache(maxsize=1)  # a layer's weights are written in a row
    def merged(layer: nn.Module) -> dict[str, Tensor]:
        with torch.no_grad():
            return _unloaded(_plain_copy(layer, lambda t: whole_of(t).clone()), merge=True).state_dict()

    def weight(layer: nn.Module, key: str) -> Tensor:
        return merged(layer)[key].cpu()

    base = model.get_base_model()
    layers = {f"{plain_name(base, name)}.": layer for name, layer in _adapted_layers(base)}
    state = {name: tensor for name, tensor in state.items() if not name.startswith(tuple(layers))}
    for prefix, layer in layers.items():
        for key, like in _unloaded(_plain_copy(layer, _blank), merge=False).state_dict().items():
            state[prefix + key] = deferred(functools.partial(weight, layer, key), like.shape, like.dtype)
    owners = {inner: prefix for prefix, layer in layers.items() for inner in layer.modules()}
    for inner, prefix in owners.items():
        if (source := getattr(inner, "tied_adapter", None)) is not None:  # trainable tokens merge at one end of a tie
            state[f"{prefix}weight"] = state[f"{owners[source]}weight"]
    return state


def _saved_by_peft(model: Any, tensors: list[Tensor]) -> list[int]:
    """Found by a rehearsal, since PEFT may also save biases and embeddings, or compute what it saves."""
    read = set()

    def note(tensor: Tensor) -> Tensor:
        read.add(id(tensor))
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    stand_in = _plain_copy(model, lambda t: deferred(functools.partial(note, t), t.shape, t.dtype))
    for adapter in model.peft_config:
        for tensor in peft.get_peft_model_state_dict(stand_in, adapter_name=adapter).values():
            computed(tensor)
    return [number for number, tensor in enumerate(tensors) if id(tensor) in read]


def _adapted_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in _torch.child_table(module).items():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield prefix + name, child
        elif child is not None:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _unloaded(layer: Any, merge: bool) -> nn.Module:
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    if merge:
        layer.merge()
    return layer.get_base_layer()


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _plain_copy(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
    """The module as it was before sharding and wrapping, with converted weights. Changing it leaves `module` alone."""
    for name, child in module.named_children():
        if not plain_name(module, name):
            return _plain_copy(child, convert)
    twin: Any = object.__new__(getattr(type(module), "_plain_class", type(module)))
    # A unit that keeps its gathered weights shows them as attributes, and merging would write to those.
    added = {UNIT_ATTRIBUTE, PARAMETERS_ATTRIBUTE, "forward", "generate", *_torch.parameter_table(module)}
    for key, value in vars(module).items():
        if key not in added:
            vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    _replace_each(_torch.parameter_table(twin), lambda p: nn.Parameter(convert(p), p.requires_grad))
    _replace_each(_torch.buffer_table(twin), convert)
    _replace_each(_torch.child_table(twin), lambda child: _plain_copy(child, convert))
    return twin


def _replace_each(table: dict[str, Any], replace: Callable[[Any], Any]) -> None:
    table.update({name: replace(value) for name, value in table.items() if value is not None})
