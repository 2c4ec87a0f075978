"""A few current models that suit a machine. Their shapes are here, so this needs no network."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tenuto.core.options import LoadOptions
from tenuto.diagnose.plan.checkpoints import header_after_conversion
from tenuto.formats.header import Header
from tenuto.hardware.machine import Machine
from tenuto.memory import planner
from tenuto.store.convert.architectures import find_architecture
from tenuto.store.convert.checkpoint import StoredTensor
from tenuto.store.convert.config import Sizes
from tenuto.store.convert.selection import in_layer

_MOST = 4
_TIED = "tie_word_embeddings"
_LEAST_TOKENS_PER_SECOND = 4  # about as fast as people read


class Suggestion(NamedTuple):
    name: str
    about: str
    size_bytes: int
    tokens_per_second: float


def _config(family: str, *sizes: int, **more: Any) -> dict[str, Any]:
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    config = dict(zip((*keys, "num_key_value_heads", "vocab_size"), sizes, strict=True))
    usual = {"max_position_embeddings": 8192, "rms_norm_eps": 1e-6, _TIED: True}
    return {"architectures": [family], **usual, **config, **more}


def _qwen35(*sizes: int, value_heads: int = 32, **more: Any) -> dict[str, Any]:
    delta_net = {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    delta_net |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    family = "Qwen3_5Moe" if "num_experts" in more else "Qwen3_5"
    return _config(
        family, *sizes, 248320, head_dim=256, linear_conv_kernel_dim=4, **delta_net, **more
    )


_UNTIED: dict[str, Any] = {_TIED: False}
_QWEN_EXPERTS: dict[str, Any] = {"num_experts": 256, "num_experts_per_tok": 8}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 512, **_UNTIED}
_OSS_EXPERTS: dict[str, Any] = {"num_local_experts": 32, "num_experts_per_tok": 4}
_OSS_EXPERTS |= {"head_dim": 64, "sliding_window": 128, **_UNTIED}
_AGENT = "thinks, and calls tools"
# The least able first: a name, what it is for, a quantization of its size, and its config.json.
_MODELS = (
    ("smollm2:360m", "for a first try", None, _config("Llama", 32, 960, 2560, 15, 5, 49152)),
    ("unsloth/Qwen3.5-0.8B-GGUF", _AGENT, None, _qwen35(24, 1024, 3584, 8, 2, value_heads=16)),
    ("unsloth/Qwen3.5-2B-GGUF", _AGENT, None, _qwen35(24, 2048, 6144, 8, 2, value_heads=16)),
    ("unsloth/Qwen3.5-4B-GGUF", _AGENT, None, _qwen35(32, 2560, 9216, 16, 4)),
    ("unsloth/Qwen3.5-9B-GGUF", _AGENT, None, _qwen35(32, 4096, 12288, 16, 4, **_UNTIED)),
    (
        "ggml-org/gpt-oss-20b-GGUF",
        _AGENT,
        "Q4_0",
        _config("GptOss", 24, 2880, 2880, 64, 8, 201088, **_OSS_EXPERTS),
    ),
    ("unsloth/Qwen3.6-35B-A3B-GGUF", _AGENT, None, _qwen35(40, 2048, 512, 16, 2, **_QWEN_EXPERTS)),
)


def suggestions(machine: Machine) -> list[Suggestion]:
    """The smallest model, and the ablest that fit in the free memory and keep up with a reader."""
    first, *others = _planned(machine)
    suited = [
        one for one, fits in others if fits and one.tokens_per_second >= _LEAST_TOKENS_PER_SECOND
    ]
    return [first[0], *suited[1 - _MOST :]]


def _planned(machine: Machine) -> Iterator[tuple[Suggestion, bool]]:
    for name, about, quant, config in _MODELS:
        plan = planner.plan(header := _header(config, quant), machine, LoadOptions())
        yield Suggestion(name, about, header.size_bytes, plan.forecast.tokens_per_second), plan.fits


def _header(config: dict[str, Any], quant: str | None) -> Header:
    architecture, text = find_architecture(config)
    sizes, weights = Sizes.of(text), list(architecture.outer)
    for layer in range(sizes.layers):
        weights += in_layer(architecture.layer(text, layer), "model.layers", layer)
    tables = ["model.embed_tokens.weight", *["lm_head.weight"] * (not config[_TIED])]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(tables, (sizes.vocabulary, sizes.hidden))
    for weight in weights:
        shape = sizes.shape(weight.shape)
        shapes[weight.source + weight.suffixes[1]] = (
            (shape[0], *shape[:0:-1]) if weight.transposed else shape
        )
    stored = {name: StoredTensor(name, Path(), 0, "BF16", shape) for name, shape in shapes.items()}
    return header_after_conversion(config, stored, quant)
