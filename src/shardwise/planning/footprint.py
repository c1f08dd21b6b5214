"""Measuring a Hugging Face language model by running it on tensors that have shapes and no values."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise import _compiler, _torch
from shardwise.engine.blocks import choose_blocks
from shardwise.planning.plan import Footprint

logger = logging.getLogger("shardwise")
TOKENS = 131  # no weight has such a side
LOSS_BYTES = 12  # for each logit: three copies in float32


def measure_footprint(model: Any, weight_dtype: torch.dtype, compute_dtype: torch.dtype) -> Footprint:
    """`model` is on the meta device, and of no use afterwards."""
    model.to(compute_dtype).eval()
    blocks = choose_blocks(model) or [model]
    width = model.get_input_embeddings().weight.size(1)
    try:
        kept = _kept_by_each(model, blocks)
    except Exception as error:  # such as a model whose control flow depends on values
        logger.info("Activations are estimated from the sizes of the weights, since a dry run failed: %s", error)
        kept = [_kept_roughly(block) * compute_dtype.itemsize for block in blocks]
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    return Footprint(
        parameters=_count(model.parameters()),
        trained=_count(parameter for parameter in model.parameters() if parameter.requires_grad),
        largest_block=max(_count(block.parameters()) for block in blocks),
        outside_blocks=_count(parameter for parameter in model.parameters() if parameter not in in_blocks),
        activations=sum(kept),
        block_activations=max(kept),
        block_inputs=len(blocks) * width * compute_dtype.itemsize,
        loss=model.get_output_embeddings().weight.size(0) * LOSS_BYTES,
        weight_bytes=weight_dtype.itemsize,
        compute_bytes=compute_dtype.itemsize,
    )


def _count(parameters: Any) -> int:
    return sum(map(Tensor.numel, parameters))


def _kept_by_each(model: nn.Module, blocks: list[nn.Module]) -> list[float]:
    """Bytes for each token. Blocks with the same parameters are run once."""
    results: dict[tuple, tuple[Any, float]] = {}

    def run_once(block: nn.Module, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (kind := _kind_of(block)) not in results:
            with _recording() as saved:
                output = forward(hidden.detach().requires_grad_(), *args, **kwargs)
            # Weights, and tables that all blocks share, do not depend on the hidden state.
            storages = {_torch.storage_id(t): t.untyped_storage().nbytes() for t in saved if _is_activation(t, block)}
            results[kind] = output, sum(storages.values()) / TOKENS
        return results[kind][0]

    for block in blocks:
        block.forward = partial(run_once, block, block.forward)
    with _compiler.FakeTensorMode(allow_non_fake_inputs=True), _AsOnGpu(), torch.enable_grad():
        model(input_ids=torch.zeros(1, TOKENS, dtype=torch.long, device="meta"), use_cache=False)
    return [results.get(_kind_of(block), (None, 0))[1] for block in blocks]


def _kind_of(block: nn.Module) -> tuple:
    return type(block), *((parameter.shape, parameter.requires_grad) for parameter in block.parameters())


@contextlib.contextmanager
def _recording() -> Iterator[list[Tensor]]:
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: saved[0]):
        yield saved


def _is_activation(tensor: Tensor, block: nn.Module) -> bool:
    base = _torch.view_base(tensor)
    whole = tensor if base is None else base
    return tensor.requires_grad and all(whole.shape != parameter.shape for parameter in block.parameters())


def _kept_roughly(block: nn.Module) -> int:
    """A block keeps about one and a half values for each input and output of a matrix."""
    return 3 * sum(sum(parameter.shape[-2:]) for parameter in block.parameters() if parameter.ndim > 1) // 2


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, like: Tensor, keeps_output: bool, *inputs: Tensor) -> Tensor:
        output = torch.empty_like(like)
        ctx.save_for_backward(*inputs, *[output] * keeps_output)
        return output


class _AsOnGpu(TorchFunctionMode):
    """These are single kernels on a GPU, which keep less than their steps would."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            query, width = args[0], args[2].size(-1)
            return _Fused.apply(query[..., :width].detach(), True, *args[:3])
        if function in (F.rms_norm, torch.rms_norm):
            return _Fused.apply(args[0].detach(), False, args[0])
        return function(*args, **kwargs or {})
