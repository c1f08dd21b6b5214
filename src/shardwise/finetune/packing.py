"""Whether a model keeps apart the examples that share a row. It is told of them by positions that start again."""

from typing import Any

import torch
from torch import Tensor

from shardwise.errors import InputError

# Each is tested. Recurrent layers, ALiBi and some older attention code read across examples whatever the positions.
KNOWN_TO_PACK = (
    *("cohere", "cohere2", "gemma", "gemma2", "gemma3_text", "glm", "glm4", "gpt2", "gpt_bigcode", "gpt_neox", "gptj"),
    *("granite", "llama", "ministral", "mistral", "mixtral", "olmo", "olmo2", "olmo3", "olmoe", "phi", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "stablelm", "starcoder2"),
)


def is_known_to_pack(config: Any) -> bool:
    return config.model_type in KNOWN_TO_PACK


def check_apart(model: Any, device: str) -> None:
    """The second of two examples must have no gradient at all for the first, which rounding cannot blur."""
    embedded: list[Tensor] = []

    def watch(module: Any, inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    tokens, positions = torch.tensor([[[1, 2, 3, 4]], [[0, 1, 0, 1]]], device=device)
    with model.get_input_embeddings().register_forward_hook(watch):
        try:
            logits = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
        except (TypeError, ValueError) as error:
            raise InputError(f"This model takes no positions ({error}). Pass --packing off.") from None
    (gradient,) = torch.autograd.grad(logits[:, 2:].float().square().sum(), embedded[:1])
    if (gradient[:, :2].abs() > 0).any():
        raise InputError("This model lets the examples in one sequence see each other. Pass --packing off.")
