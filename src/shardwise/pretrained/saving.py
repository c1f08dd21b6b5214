"""`save_pretrained`."""

import contextlib
import copy
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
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
from shardwise.checkpoint.party import Party, current_party
from shardwise.checkpoint.values import StateDictOptions, whole_of
from shardwise.errors import CheckpointError
from shardwise.pretrained.loading import deferred_model


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike,
    *,
    dtype: torch.dtype | None = None,
    merge: bool = False,
    progress: Progress = lambda done, total: None,
) -> None:
    """Write a sharded Hugging Face model for plain transformers, one tensor at a time. All ranks call this.

    Args:
        model: It may be inside wrappers, such as `FullyShardedDataParallel`. Of a PEFT model, only the adapters
            are written, for `peft.PeftModel.from_pretrained`.
        folder: Rank 0 writes there. Earlier weights stay whole until the new ones replace them.
        dtype: For the floating-point weights. By default each keeps its own.
        merge: For a PEFT model: write the base model with the active adapters merged in. `model` does not change.
        progress: Called with the bytes written so far and their total.
    """
    party, inner, folder = current_party(), _unwrapped(model), Path(folder)
    if blank := [name for name, tensor in model.named_parameters() if _torch.local_of(tensor).is_meta]:
        raise ValueError(f"'{blank[0]}' is on the meta device, so it has no values to save.")
    if not _is_peft(inner):
        if merge or getattr(inner, "peft_config", None):
            raise ValueError(
                "Adapters are saved and merged through the model that peft.get_peft_model returns, "
                f"but this is a {type(inner).__name__}."
            )
        return _save_whole(party, inner, read_model(model, None, StateDictOptions()), folder, dtype, progress)

    from shardwise.pretrained import adapters  # peft is optional

    if merge:
        base = inner.get_base_model()
        state = adapters.with_adapters_merged(inner, read_model(base, None, StateDictOptions()))
        return _save_whole(party, _unwrapped(base), state, folder, dtype, progress)
    write = adapters.adapter_writer(party, inner, dtype)
    size = party.share(party.attempt_on_first(lambda: _write_by_way_of_drafts(folder, write)))[0]
    progress(size, size)


def save_any_model(model: nn.Module, folder: Path) -> None:
    """As `save_pretrained`, but a model that is not from Hugging Face gives only its weights."""
    if _inside_wrappers(model) is not None:
        return save_pretrained(model, folder)
    state = read_model(model, None, StateDictOptions())
    write_weights(current_party(), {name: _whole(tensor) for name, tensor in state.items()}, folder)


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


def _inside_wrappers(model: nn.Module) -> Any:
    for name, module in model.named_modules():
        if (isinstance(module, transformers.PreTrainedModel) or _is_peft(module)) and not plain_name(model, name):
            return module
    return None


def _unwrapped(model: nn.Module) -> Any:
    if (inner := _inside_wrappers(model)) is not None:
        return inner
    raise TypeError(
        f"save_pretrained takes a model of transformers, not a {type(model).__name__}. Use shardwise.checkpoint.save."
    )


def _is_peft(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def _save_whole(
    party: Party, model: Any, state: dict[str, Tensor], folder: Path, dtype: torch.dtype | None, progress: Progress
) -> None:
    ties = model.all_tied_weights_keys
    untied = any(state.get(name) is not state.get(original) for name, original in ties.items())
    left_out = {*(() if untied else ties), *(model._keys_to_ignore_on_save or ())}
    weights = {name: _whole(tensor) for name, tensor in state.items() if name not in left_out}
    write_weights(party, revert_weight_conversion(model, weights), folder, dtype, progress)
    party.attempt_on_first(lambda: _write_by_way_of_drafts(folder, partial(_write_configs, model, dtype, untied)))


def _whole(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Deferred):
        return tensor.detach()
    return deferred(partial(whole_of, tensor), tensor.shape, tensor.dtype, _torch.local_of(tensor).device)


def _write_configs(model: Any, dtype: torch.dtype | None, untied: bool, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [getattr(model, "_plain_class", type(model)).__name__]
    for each in (config, *filter(None, (getattr(config, key, None) for key in config.sub_configs))):
        each.dtype = dtype or model.dtype
        if untied and _can_untie(each):
            each.tie_word_embeddings = False
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _can_untie(config: Any) -> bool:
    """T5's config reads the flag as something else. Transformers still leaves apart stored weights that differ."""
    return not type(config).from_dict({**config.to_dict(), "tie_word_embeddings": False}).tie_word_embeddings


def _write_by_way_of_drafts(folder: Path, write: Callable[[Path], None]) -> int:
    """Each earlier file stays whole until the new one replaces it. Gives the bytes written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, suffix=".unfinished") as drafts:
        if (card := folder / "README.md").is_file():
            shutil.copy(card, drafts)  # PEFT adds to it
        write(Path(drafts))
        files = {path: path.stat().st_size for path in Path(drafts).rglob("*") if path.is_file()}
        for path in files:
            (target := folder / path.relative_to(drafts)).parent.mkdir(exist_ok=True)
            with replacing(target) as draft:
                path.rename(draft)
    return sum(files.values())
