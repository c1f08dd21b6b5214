"""`from_pretrained`. Transformers builds the model around deferred weights, and each rank then reads its own parts."""

import contextlib
import inspect
import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.utils import cached_file

from shardwise import _torch
from shardwise.auto import auto_shard
from shardwise.checkpoint.deferred import Deferred, computed, deferred
from shardwise.checkpoint.exporting import WEIGHTS_FILE
from shardwise.checkpoint.model_state import read_model, write_model
from shardwise.checkpoint.party import Party, current_party
from shardwise.checkpoint.values import StateDictOptions
from shardwise.engine.sharding import fully_shard
from shardwise.errors import CheckpointError, ShardwiseError
from shardwise.mesh import default_mesh

SHARDING_OPTIONS = {"tensor_parallel", *inspect.signature(fully_shard).parameters} - {"module", "ignored_params"}
HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"}
REFUSED_OPTIONS = {"device_map", "distributed_config", "gguf_file", "ignored_params", "quantization_config", "variant"}


def from_pretrained(
    name: str | os.PathLike,
    model_class: Any = None,
    *,
    dtype: torch.dtype = torch.float32,
    prepare: Callable[[Any], nn.Module | None] | None = None,
    **options: Any,
) -> Any:
    """A Hugging Face model, sharded as by `auto_shard`. Each rank reads only its own part of the weights.

    Args:
        name: A name on Hugging Face, or a folder. The weights must be safetensors.
        model_class: Such as `AutoModelForCausalLM`. By default, the class that the model was saved from.
        dtype: Of the shards. To compute in another type, give an `mp_policy`.
        prepare: Changes the model before it is sharded, such as by adding adapters. It may return another model.
        options: For `auto_shard`, and for the `from_pretrained` of transformers.
    """
    if refused := REFUSED_OPTIONS & options.keys():
        raise ValueError(f"shardwise.from_pretrained does not take {', '.join(sorted(refused))}. Leave that out.")
    sharding = {key: options.pop(key) for key in SHARDING_OPTIONS & options.keys()}
    if sharding.get("mesh") is None:
        default_mesh()  # starts the process group
    party, wants_report = current_party(), options.pop("output_loading_info", False)
    with _as_random_as_the_first_rank(party):
        model, report = party.attempt(lambda: deferred_model(name, model_class, dtype=dtype, **options))
        with _LoadingIntoDeferred():
            if prepare is not None and (prepared := prepare(model)) is not None:
                model = prepared
    weights = _take_weights(model)
    auto_shard(model, **sharding)
    party.attempt(lambda: write_model(model, weights, StateDictOptions(strict=False)))
    return (model, report) if wants_report else model


def deferred_model(
    name: str | os.PathLike, model_class: Any, weights: Mapping[str, Tensor] | None = None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """The model with deferred weights, by default its own, and the report of what was missing."""
    hub = {key: options.pop(key) for key in HUB_OPTIONS & options.keys()}
    trust, dtype = {"trust_remote_code": options.pop("trust_remote_code", False)}, options.pop("dtype")
    if (config := options.pop("config", None)) is None:
        config, options = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, **hub, **trust, **options
        )
        options.pop("name_or_path", None)
    if getattr(config, "quantization_config", None):
        raise CheckpointError(f"'{name}' is quantized, so it cannot be sharded. Choose its unquantized original.")
    model_class = model_class or getattr(transformers, (config.architectures or ["?"])[0], None)
    if model_class is None:
        raise CheckpointError(f"'{name}' names no class of transformers. Give one, such as AutoModelForCausalLM.")
    if not issubclass(model_class, transformers.PreTrainedModel):
        with torch.device("meta"):
            skeleton = model_class.from_config(config, **trust)
        model_class, config = type(skeleton), skeleton.config
    with contextlib.suppress(OSError):
        options.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(name, **hub))
    weights = _mapped(weight_files(name, **hub)) if weights is None else weights
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=dict(weights), dtype=dtype, output_loading_info=True, **options
    )
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    return model, report


def weight_files(name: str | os.PathLike, **hub: Any) -> list[str]:
    """Downloaded if need be."""
    try:
        return [cached_file(name, WEIGHTS_FILE, **hub)]
    except OSError:
        try:
            index = Path(cached_file(name, f"{WEIGHTS_FILE}.index.json", **hub))
        except OSError as error:
            raise CheckpointError(f"'{name}' has no weights in safetensors files. Save it anew with them.") from error
    parts = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    if any(Path(part).name != part for part in parts):
        raise CheckpointError(f"{index} points outside its folder, so it is not read.")
    return [cached_file(name, part, **hub) for part in parts]


def _mapped(paths: list[str]) -> dict[str, Tensor]:
    weights = {}
    for path in paths:
        try:
            file = safetensors.safe_open(path, "pt")
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path} is damaged ({error}). Fetch or save it again.") from None
        for key in file.offset_keys():
            view = file.get_tensor(key)  # of the mapped file
            weights[key] = deferred(partial(Tensor.detach, view), view.shape, view.dtype)
    return weights


@contextlib.contextmanager
def _as_random_as_the_first_rank(party: Party) -> Any:
    """Weights that the files lack, such as a new head's, are drawn at random, and must be the same on all ranks."""
    first = party.share(torch.get_rng_state().numpy().tobytes().hex() if party.rank == 0 else None)[0]
    first = torch.frombuffer(bytearray.fromhex(first), dtype=torch.uint8)
    with torch.random.fork_rng([], enabled=not torch.equal(first, torch.get_rng_state())):
        torch.set_rng_state(first)
        yield


class _LoadingIntoDeferred(TorchFunctionMode):
    """Lets `load_state_dict` replace a weight that has not been read, as a saved adapter's head or biases do."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(weight := args[0], Deferred) and isinstance(weight, nn.Parameter):
            if function is Tensor.copy_:
                value = args[1].detach().to("cpu", weight.dtype, copy=True).expand(weight.shape)
                replacement: Any = deferred(lambda: computed(value), weight.shape, weight.dtype)
                weight.call, weight.position = replacement.call, replacement.position
                return weight
            if function == Tensor.data.__set__ and not _is_cast_of(args[1], weight):  # type: ignore[attr-defined]
                raise ShardwiseError(
                    "prepare assigned to a weight's .data, as PiSSA does, but the weights have not been read yet. "
                    "Load the model with transformers, change it, and then call auto_shard."
                )
            if function in (Tensor.clone, torch.clone):
                args = (weight.detach(), *args[1:])  # which a later load leaves alone
        return function(*args, **kwargs or {})


def _is_cast_of(value: Tensor, weight: Deferred) -> bool:
    while isinstance(value, Deferred) and value.call is not weight.call:
        if value.call.function is not torch.ops.aten._to_copy.default:
            return False
        value = value.call.args[0]
    return isinstance(value, Deferred)


def _take_weights(model: nn.Module) -> dict[str, Tensor]:
    """Leaves blanks on the meta device for the deferred parameters, and reads the buffers."""
    state = read_model(model, None, StateDictOptions()).items()
    weights = {id(t): (name, t) for name, t in state if isinstance(t, Deferred) and isinstance(t, nn.Parameter)}
    successors: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for table in (_torch.parameter_table(module), _torch.buffer_table(module)):
            for attribute, tensor in table.items():
                if isinstance(tensor, Deferred):
                    table[attribute] = successors[tensor] = (
                        successors[tensor] if tensor in successors else _successor(tensor)
                    )
    return {name: tensor.detach() for name, tensor in weights.values()}


def _successor(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return computed(tensor).clone()
    return nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), tensor.requires_grad)
