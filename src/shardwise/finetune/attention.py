"""Causal attention with no mask, which lets PyTorch use its quickest kernels.

Transformers leaves the mask out only after reading the batch on the host, and so never in a CUDA graph.
"""

from typing import Any

import transformers

from shardwise.finetune.packing import is_known_to_pack

MASKLESS = "shardwise_causal"  # transformers makes no mask for a name that has no mask function


def drop_needless_masks(model: Any) -> None:
    """For rows that hold one example each, with any padding after it. The models that pack are tested for this too."""
    config = model.config
    sees_all_earlier = getattr(config, "is_causal", True) and not any(
        getattr(config, name, None) for name in ("sliding_window", "use_bidirectional_attention")
    )
    if is_known_to_pack(config) and sees_all_earlier and config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register(MASKLESS, transformers.AttentionInterface()["sdpa"])
        config._attn_implementation = MASKLESS
