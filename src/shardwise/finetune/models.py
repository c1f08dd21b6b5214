"""Finding, loading and exporting Hugging Face models. Never unpickles, and never runs a model's own code."""

import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import transformers

from shardwise.auto import auto_shard
from shardwise.checkpoint.folders import sync
from shardwise.checkpoint.party import current_party
from shardwise.errors import InputError
from shardwise.finetune.data.files import PIECE_CHARACTERS, read_pieces
from shardwise.finetune.request import ADAPTER_FOLDER, MODEL_FOLDER, NO_TEMPLATE
from shardwise.pretrained import from_pretrained, save_pretrained
from shardwise.pretrained.loading import weight_files

NEW_VOCABULARY_SIZE = 2048
TOKENIZER_SAMPLE_CHARACTERS = 100 * PIECE_CHARACTERS
NEW_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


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

    def load(self, prepare: Callable[[Any], Any], **sharding: Any) -> Any:
        """Changed by `prepare` and then sharded by `auto_shard`, in float32."""
        quieten()
        auto = transformers.AutoModelForCausalLM
        if self.name is None:
            return auto_shard(prepare(auto.from_config(self.config)), **sharding)
        model, report = from_pretrained(self.name, auto, prepare=prepare, output_loading_info=True, **sharding)
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.name} has no weights for {missing[:3]}. Choose a complete causal language model.")
        return model


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def new_model(text: Iterable[str]) -> ModelSource:
    """A small Llama with a byte-level tokenizer fitted to the text."""
    end, fitted = "<|end|>", tokenizers.ByteLevelBPETokenizer()
    sample, characters = [], 0
    for piece in text:
        sample.append(piece)
        if (characters := characters + min(len(piece) + 1, PIECE_CHARACTERS)) >= TOKENIZER_SAMPLE_CHARACTERS:
            break
    fitted.train_from_iterator(sample, vocab_size=NEW_VOCABULARY_SIZE, special_tokens=[end], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(fitted.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)
    tokenizer.chat_template = NEW_CHAT_TEMPLATE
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


def find_config(name: str) -> Any:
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
        raise InputError(f"'{name}' is quantized, so it cannot be sharded. Choose its unquantized original.")
    return config


def find_model(name: str) -> ModelSource:
    """Check the model and fetch its files, once, before any rank needs them."""
    config = find_config(name)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not set(tokenizer("Some text", add_special_tokens=False)["input_ids"]) - set(tokenizer.all_special_ids):
            raise OSError("its tokenizer files are missing")
        weight_files(name)
    except Exception as error:
        raise InputError(
            f"Cannot use the model '{name}': {_first_sentence(error)}. It needs a tokenizer and safetensors weights."
        ) from None
    return ModelSource(str(Path(name).resolve()) if os.path.isdir(name) else name, config, tokenizer)


def choose_template(source: ModelSource, template: str | None) -> ModelSource:
    """The export's tokenizer has the same one, so the model is used as it was trained."""
    if template == NO_TEMPLATE:
        source.tokenizer.chat_template = None
    elif template is not None:
        source.tokenizer.chat_template = "".join(read_pieces(Path(template), "utf-8"))
        try:
            source.tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise InputError(f"{template} does not work as a chat template: {_first_sentence(error)}.") from None
    return source


def export(model: Any, source: ModelSource, out: Path, has_adapters: bool) -> None:
    """The model comes last, since it marks the run as finished."""
    if has_adapters:
        _export_folder(model, source, out / ADAPTER_FOLDER, merge=False)
    _export_folder(model, source, out / MODEL_FOLDER, merge=has_adapters)


def _export_folder(model: Any, source: ModelSource, folder: Path, merge: bool) -> None:
    """It appears whole or not at all."""
    unfinished, party = folder.with_name(f"{folder.name}.unfinished"), current_party()
    party.attempt_on_first(lambda: shutil.rmtree(unfinished, ignore_errors=True))
    save_pretrained(model, unfinished, merge=merge)

    def finish() -> None:
        for path in source.tokenizer.save_pretrained(unfinished):
            sync(Path(path))
        if folder.name == ADAPTER_FOLDER:
            shutil.rmtree(folder, ignore_errors=True)  # from an attempt that ended before the model was whole
        unfinished.rename(folder)
        sync(folder.parent)

    party.attempt_on_first(finish)


def _first_sentence(error: Exception) -> str:
    return str(error).strip().split("\n")[0].split(". ")[0].rstrip(".") or type(error).__name__
