"""Which family a checkpoint belongs to, and whether it can be converted."""

import re
from collections.abc import Mapping
from typing import Any

from tenuto.core.errors import UnsupportedModelError
from tenuto.store.convert.checkpoint import POOLING
from tenuto.store.convert.config import CheckpointConfig, text_config
from tenuto.store.convert.families import gemma, gpt_oss, llama, qwen
from tenuto.store.convert.methods import read_method
from tenuto.store.convert.rope import scaling_kind
from tenuto.store.convert.weights import Architecture, unsupported_variant
from tenuto.store.purposes import OtherPurposeError, check_purpose

_ARCHITECTURES = {  # by transformers' classes, without their endings
    "Llama": llama.LLAMA,
    "LLaMA": llama.LLAMA,
    "Mistral": llama.LLAMA,
    "SmolLM3": llama.SMOLLM3,
    "Idefics3": llama.SMOLVLM,
    "SmolVLM": llama.SMOLVLM,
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
    "Gemma4Assistant": gemma.GEMMA4_ASSISTANT,
    "GptOss": gpt_oss.GPT_OSS,
}
_FAMILIES = (
    "Llama, Mistral, SmolLM3, SmolVLM, Phi-3, Granite, Qwen2 to Qwen3.5, Gemma 3 and 4, gpt-oss, "
    "BERT, XLM-RoBERTa and Nomic BERT"
)
_SAME_PRODUCTS = {"gemma2": "gemma3", "mistral3": "llama", "qwen2vl": "qwen2", "qwen3vl": "qwen3"}
_ENCODERS = re.compile(
    r"(Bert|XLMRoberta|NomicBert)Model|(Bert|XLMRoberta)ForSequenceClassification"
)


def is_bert(config: Mapping[str, Any]) -> bool:
    """Whether this is an embedding model or a reranker, which bert.py converts."""
    match config.get("architectures"):
        case [str(name)]:
            return bool(_ENCODERS.fullmatch(name))
    return False


def scores_pairs(config: Mapping[str, Any]) -> bool:
    """Of a model for which `is_bert` holds."""
    return bool(config["architectures"][0].endswith("Classification"))


def check_bert(config: Mapping[str, Any], has_pooling: bool) -> None:
    name, labels = config["architectures"][0], config.get("id2label")
    if scores_pairs(config):
        if (len(labels) if isinstance(labels, dict) else config.get("num_labels")) != 1:
            raise OtherPurposeError(
                f"This checkpoint is a classifier: {name}, with several labels. "
                "A reranker gives one score for each text."
            )
    elif not has_pooling:
        raise UnsupportedModelError(
            f"This {name} has no {POOLING}, so it does not say how to embed a text. "
            "Use a sentence-transformers model, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    plain: dict[str, object] = {"hidden_act": "gelu", "position_embedding_type": "absolute"}
    if name == "NomicBertModel":
        plain = {"activation_function": "swiglu", "hidden_act": "silu", "rotary_emb_fraction": 1}
        plain |= dict.fromkeys(("prenorm", "rotary_emb_interleaved", "moe_every_n_layers"), False)
    for key, usual in plain.items():
        if config.get(key) not in (usual, None):
            raise unsupported_variant(name, f"the {key} {config[key]!s:.40}")


def with_same_products(name: str) -> Architecture:
    """The family whose matrices have the names and layouts of a GGUF's architecture."""
    for architecture in _ARCHITECTURES.values():
        if architecture.name == _SAME_PRODUCTS.get(name, name):
            return architecture
    raise UnsupportedModelError(
        f"Tenuto cannot convert an adapter for the {name:.40} architecture. Give it as a GGUF, "
        "from llama.cpp's convert_lora_to_gguf.py."
    )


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
