"""Finding, loading and exporting Hugging Face models. Never unpickles, and never runs a model's own code."""

import itertools
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import torch.distributed as dist
import transformers
from transformers.utils import cached_file

from shardwise.checkpoint import StateDictOptions, get_model_state_dict
from shardwise.errors import InputError

NEW_VOCABULARY_SIZE = 2048
TOKENIZER_SAMPLE_PIECES = 100


@dataclass(frozen=True)
class ModelSource:
    name: str | None  # None for a new model
    config: Any
    tokenizer: Any

    @property
    def longest_sequence(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary_size(self) -> int:
        return self.config.get_text_config().vocab_size

    def load(self) -> Any:
        """The whole model on the CPU, in float32."""
        quieten()
        auto = transformers.AutoModelForCausalLM
        if self.name is None:
            return auto.from_config(self.config)
        model, report = auto.from_pretrained(
            self.name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.name} has no weights for {missing[:3]}. Choose a complete causal language model.")
        return model


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def new_model(text: Iterable[str]) -> ModelSource:
    """A small Llama with a byte-level tokenizer fitted to the text."""
    end, fitted = "<|end|>", tokenizers.ByteLevelBPETokenizer()
    sample = list(itertools.islice(text, TOKENIZER_SAMPLE_PIECES))
    fitted.train_from_iterator(sample, vocab_size=NEW_VOCABULARY_SIZE, special_tokens=[end], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(fitted.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return ModelSource(None, config, tokenizer)


def find_model(name: str) -> ModelSource:
    """Check the model and fetch its files, once, before any rank needs them."""
    quieten()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"Cannot open the model '{name}': {_first_sentence(error)}. "
            "Give --model a name on Hugging Face, or a folder written by save_pretrained."
        ) from None
    sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or sees_ahead:
        raise InputError(f"'{name}' is a {config.model_type} model, not a causal language model. Choose another.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"'{name}' is quantized, so it cannot be trained in full. Choose its unquantized original.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not set(tokenizer("Some text", add_special_tokens=False)["input_ids"]) - set(tokenizer.all_special_ids):
            raise OSError("its tokenizer files are missing")
        _fetch_weights(name)
    except Exception as error:
        raise InputError(
            f"Cannot use the model '{name}': {_first_sentence(error)}. It needs a tokenizer and safetensors weights."
        ) from None
    return ModelSource(name, config, tokenizer)


def export(model: Any, source: ModelSource, folder: Path) -> None:
    """All ranks gather one tensor at a time for rank 0, which writes them. `folder` appears whole or not at all."""
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        unfinished = folder.with_name(f"{folder.name}.unfinished-{os.getpid()}")
        model.save_pretrained(unfinished, state_dict=weights)
        source.tokenizer.save_pretrained(unfinished)
        unfinished.rename(folder)


def _fetch_weights(name: str) -> None:
    try:
        cached_file(name, "model.safetensors")
    except OSError:
        index = json.loads(Path(cached_file(name, "model.safetensors.index.json")).read_bytes())
        for part in sorted(set(index["weight_map"].values())):
            cached_file(name, part)


def _first_sentence(error: Exception) -> str:
    return str(error).strip().split("\n")[0].split(". ")[0].rstrip(".") or type(error).__name__
