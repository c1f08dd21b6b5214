"""The survey's models. Each takes a batch as keywords, gives its loss under "loss", and has no dropout."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

CLASSES, PATCH = 1000, 16


@dataclass(frozen=True)
class Size:
    width: int
    blocks: int
    rows: int  # in a rank's batch
    side: int  # of an image, in patches; a sequence has its square of tokens
    vocabulary: int

    @property
    def heads(self):
        return self.width // 64


SIZES = {
    ("cpu", "small"): Size(128, 8, 2, 4, 2048),
    ("cpu", "large"): Size(512, 8, 2, 6, 8192),
    ("cuda", "small"): Size(512, 12, 4, 16, 32000),
    ("cuda", "large"): Size(1536, 16, 32, 16, 32000),
}


def vit(size):
    config = transformers.ViTConfig(
        hidden_size=size.width,
        num_hidden_layers=size.blocks,
        num_attention_heads=size.heads,
        intermediate_size=4 * size.width,
        image_size=size.side * PATCH,
        num_labels=CLASSES,
    )
    return transformers.ViTForImageClassification(config)


def resnet(size):
    """ResNet-50, at a width of 512."""
    widths = [size.width * factor // 2 for factor in (1, 2, 4, 8)]
    config = transformers.ResNetConfig(embedding_size=size.width // 8, hidden_sizes=widths, num_labels=CLASSES)
    return transformers.ResNetForImageClassification(config)


def t5(size):
    config = transformers.T5Config(
        vocab_size=size.vocabulary,
        d_model=size.width,
        d_ff=4 * size.width,
        num_layers=size.blocks // 2,
        num_heads=size.heads,
        dropout_rate=0.0,
        decoder_start_token_id=0,
        use_cache=False,
    )
    return transformers.T5ForConditionalGeneration(config)


def _decoder(kind, size, **settings):
    config = kind(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads,
        use_cache=False,
        **settings,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def experts(size):
    return _decoder(transformers.MixtralConfig, size, num_hidden_layers=size.blocks // 2, intermediate_size=size.width)


def lora(size):
    import peft

    base = _decoder(transformers.Qwen2Config, size, num_hidden_layers=size.blocks, intermediate_size=3 * size.width)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))


class Residuals(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, features):
        x = features
        for block in self.blocks:
            x = x + block(x)
        return {"loss": x.float().square().mean()}


def odd(size):
    """No side divides among the ranks."""
    width, hidden = size.width + 1, 4 * size.width - 3
    layers = lambda: (nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))  # noqa: E731
    return Residuals(nn.Sequential(*layers()) for _ in range(size.blocks))


class Patchwork(nn.Module):
    """A matrix whose every few rows are a parameter of their own."""

    def __init__(self, width, pieces):
        super().__init__()
        self.rows = nn.ParameterList(rows.clone() for rows in (torch.randn(width, width) / width).tensor_split(pieces))

    def forward(self, x):
        return (x @ torch.cat(list(self.rows))).tanh()


def tiny(size):
    """1,000 to 4,000 parameters."""
    return Residuals(Patchwork(size.width + 1, min(size.width, 256)) for _ in range(size.blocks))


def images(size, generator):
    side, place = size.side * PATCH, {"generator": generator, "device": generator.device}
    dtype = torch.bfloat16 if generator.device.type == "cuda" else torch.float32
    return {
        "pixel_values": torch.randn(size.rows, 3, side, side, dtype=dtype, **place),
        "labels": torch.randint(CLASSES, (size.rows,), **place),
    }


def tokens(size, generator):
    ids = torch.randint(size.vocabulary, (size.rows, size.side**2), generator=generator, device=generator.device)
    return {"input_ids": ids, "labels": ids}


def features(size, generator):
    shape, device = (size.rows, size.side**2, size.width + 1), generator.device
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return {"features": torch.randn(shape, generator=generator, device=device, dtype=dtype)}


@dataclass(frozen=True)
class Model:
    build: Callable
    batch: Callable


MODELS = {
    "vit": Model(vit, images),
    "resnet": Model(resnet, images),
    "t5": Model(t5, tokens),
    "experts": Model(experts, tokens),
    "lora": Model(lora, tokens),
    "odd": Model(odd, features),
    "tiny": Model(tiny, features),
}
# T5's attention stays whole, since PyTorch's styles cannot split its position bias.
_STYLES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "fc1", "wi"), ("ColwiseParallel", {})),
    **dict.fromkeys(("o_proj", "fc2", "wo"), ("RowwiseParallel", {})),
}


def styles_for(model):
    return {name: style for name, _ in model.named_modules() if (style := _STYLES.get(name.rpartition(".")[2]))}
