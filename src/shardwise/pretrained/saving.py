"""`save_pretrained`."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import cached_file

from shardwise import _torch
from shardwise.checkpoint.deferred import Deferred, deferred
from shardwise.checkpoint.exporting import Progress, write_weights
from shardwise.checkpoint.folders import replacing
from shardwise.checkpoint.model_state import read_model
from shardwise.checkpoint.names import listed, plain_name
from shardwise.checkpoint.party import current_party
from shardwise.checkpoint.values import StateDictOptions, whole_of
from shardwise.errors import CheckpointError
from shardwise.pretrained.loading import deferred_model


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike,
    *,
    dtype: torch.dtype | None = None,
    progress: Progress = lambda done, total: None,
) -> None:
    """Write a sharded Hugging Face model for plain transformers, one tensor at a time. All ranks call this.

    Args:
        model: It may be inside wrappers, such as `FullyShardedDataParallel`.
        folder: Rank 0 writes there. Earlier weights stay whole until the new ones replace them.
        dtype: For the floating-point weights. By default each keeps its own.
        progress: Called with the bytes written so far and their total.
    """
    party, inner = current_party(), _unwrapped(model)
    write_weights(party, revert_weight_conversion(inner, _whole_weights(model, inner)), Path(folder), dtype, progress)
    party.attempt_on_first(lambda: _write_configs(inner, Path(folder), dtype))


def save_in_likeness(
    name: str, weights: Mapping[str, Tensor], folder: Path, dtype: torch.dtype | None, progress: Progress
) -> None:
    """Write the model `name` with other weights, and its tokenizer if it has one."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    as_saved = next((tensor.dtype for tensor in weights.values() if tensor.is_floating_point()), None)
    party = current_party()
    model, report = party.attempt(
        lambda: deferred_model(name, None, weights, dtype=as_saved, ignore_mismatched_sizes=True)
    )
    if misfits := [
        *report["missing_keys"],
        *report["unexpected_keys"],
        *(key for key, *_ in report["mismatched_keys"]),
    ]:
        raise CheckpointError(f"The checkpoint and '{name}' differ in {listed(sorted(misfits))}. Give its own model.")
    save_pretrained(model, folder, dtype=dtype, progress=progress)
    with contextlib.suppress(OSError):
        cached_file(name, "tokenizer_config.json")
        tokenizer = party.attempt(lambda: transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False))
        party.attempt(lambda: tokenizer.save_pretrained(folder))


def _unwrapped(model: nn.Module) -> Any:
    for name, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel) and not plain_name(model, name):
            return module
    raise TypeError(
        f"save_pretrained takes a model of transformers, not a {type(model).__name__}. Use shardwise.checkpoint.save."
    )


def _whole_weights(model: nn.Module, inner: Any) -> dict[str, Tensor]:
    """Without those that transformers ties anew, or ignores."""
    state = read_model(model, None, StateDictOptions())
    tied = {copy for copy, original in inner.all_tied_weights_keys.items() if state.get(copy) is state.get(original)}
    left_out = tied | set(inner._keys_to_ignore_on_save or ())
    if blank := [name for name, tensor in state.items() if _torch.local_of(tensor).is_meta]:
        raise ValueError(f"'{blank[0]}' is on the meta device, so it has no values to save.")
    return {name: _whole(tensor) for name, tensor in state.items() if name not in left_out}


def _whole(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Deferred):
        return tensor.detach()
    return deferred(partial(whole_of, tensor), tensor.shape, tensor.dtype, _torch.local_of(tensor).device)


def _write_configs(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [getattr(model, "_plain_class", type(model)).__name__]
    for each in (config, *filter(None, (getattr(config, key, None) for key in config.sub_configs))):
        each.dtype = dtype or model.dtype
    with tempfile.TemporaryDirectory() as drafts:
        config.save_pretrained(drafts)
        if model.can_generate():
            model.generation_config.save_pretrained(drafts)
        for path in Path(drafts).iterdir():
            with replacing(folder / path.name) as draft:
                draft.write_bytes(path.read_bytes())
