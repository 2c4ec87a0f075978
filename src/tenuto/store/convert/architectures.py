"""Which family a checkpoint belongs to, and whether it can be converted."""

from collections.abc import Mapping
from typing import Any

from tenuto.core.errors import UnsupportedModelError
from tenuto.store.convert.checkpoint import POOLING
from tenuto.store.convert.config import CheckpointConfig, text_config
from tenuto.store.convert.families import gemma, gpt_oss, llama, qwen
from tenuto.store.convert.methods import read_method
from tenuto.store.convert.rope import scaling_kind
from tenuto.store.convert.weights import Architecture, unsupported_variant
from tenuto.store.purposes import check_purpose

_ARCHITECTURES = {  # by transformers' classes, without their endings
    "Llama": llama.LLAMA,
    "LLaMA": llama.LLAMA,
    "Mistral": llama.LLAMA,
    "SmolLM3": llama.SMOLLM3,
    "Phi3": llama.PHI3,
    "Granite": llama.GRANITE,
    "GraniteMoe": llama.GRANITE_MOE,
    "Qwen2": qwen.QWEN2,
    "Qwen3": qwen.QWEN3,
    "Qwen3Moe": qwen.QWEN3_MOE,
    "Qwen3Next": qwen.QWEN3_NEXT,
    "Qwen3_5": qwen.QWEN35,
    "Qwen3_5Moe": qwen.QWEN35_MOE,
    "Gemma3": gemma.GEMMA3,
    "Gemma4": gemma.GEMMA4,
    "GptOss": gpt_oss.GPT_OSS,
}
_FAMILIES = (
    "Llama, Mistral, SmolLM3, Phi-3, Granite, Qwen2 to Qwen3.5, Gemma 3 and 4, gpt-oss and BERT "
    "embeddings"
)


def is_bert(config: Mapping[str, Any]) -> bool:
    """Whether this is a BERT model, which bert.py converts."""
    return config.get("architectures") == ["BertModel"]


def check_bert(config: Mapping[str, Any], has_pooling: bool) -> None:
    if not has_pooling:
        raise UnsupportedModelError(
            f"This BertModel has no {POOLING}, so it does not say how to embed a text. "
            "Use a sentence-transformers model, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    for key, plain in ("hidden_act", "gelu"), ("position_embedding_type", "absolute"):
        if config.get(key, plain) != plain:
            raise unsupported_variant("BertModel", f"the {key} {config[key]!s:.40}")


def find_architecture(config: Mapping[str, Any]) -> tuple[Architecture, CheckpointConfig]:
    """The rule for a config.json, and the config of its text model. Or UnsupportedModelError."""
    check_purpose(config)
    read_method(config)
    names = config.get("architectures")
    name = str(
        names[0] if names and isinstance(names, list) else config.get("model_type", "unnamed")
    )
    family = name.removesuffix("ForCausalLM").removesuffix("ForConditionalGeneration")
    if not (architecture := _ARCHITECTURES.get(family)):
        raise UnsupportedModelError(
            f"Tenuto cannot convert the {name:.60} architecture, only {_FAMILIES}. "
            "Use a GGUF build of the model."
        )
    values = {**architecture.defaults, **text_config(config)}
    if (kind := scaling_kind(values)) not in architecture.scalings:
        raise unsupported_variant(name, f"{kind:.40} RoPE scaling")
    for key, allowed in {"hidden_act": ("silu", "swish"), **architecture.required}.items():
        if key in values and values[key] not in allowed:
            raise unsupported_variant(name, f"the {key} {values[key]!s:.40}")
    return architecture, CheckpointConfig(values)
