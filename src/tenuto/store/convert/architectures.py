"""The families of models that can be converted. Each is a list of tensors and a few settings.

Every difference between a checkpoint's layout and ggml's is a choice of rows, so a tensor can be
converted a few rows at a time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tenuto.core.errors import UnsupportedModelError
from tenuto.store.convert.checkpoint import POOLING
from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes
from tenuto.store.convert.rope import scaling_kind
from tenuto.store.purposes import check_purpose

Rows: TypeAlias = NDArray[np.intp]  # row numbers, shaped like a tensor without its last axis


class PrequantizedError(UnsupportedModelError):
    """A checkpoint was already quantized for another engine, with `method`."""

    def __init__(self, method: str) -> None:
        super().__init__(method)
        self.method = method

    def __str__(self) -> str:
        return (
            f"This checkpoint is quantized with {self.method}, which Tenuto cannot convert. "
            "Use a GGUF build of the model, or its unquantized checkpoint."
        )


def _all_rows(rows: Rows, sizes: Sizes) -> Rows:
    return rows


def _rotary_pairs(rows: Rows, sizes: Sizes) -> Rows:
    """Checkpoints rotate a head's row i with row i + head / 2; these graphs rotate neighbours."""
    return rows.reshape(-1, 2, sizes.head // 2).swapaxes(1, 2).ravel()


def _gate_half(rows: Rows, sizes: Sizes) -> Rows:
    return rows[:, : sizes.feed_forward]


def _up_half(rows: Rows, sizes: Sizes) -> Rows:
    return rows[:, sizes.feed_forward :]


@dataclass(frozen=True)
class Weight:
    """A weight, with its bias if the checkpoint has one. `shape` names attributes of `Sizes`."""

    name: str
    source: str
    shape: str
    pick: Callable[[Rows, Sizes], Rows] = _all_rows
    layer: int | None = None


def _no_settings(config: CheckpointConfig) -> Metadata:
    return {}


@dataclass(frozen=True)
class Architecture:
    name: str  # llama.cpp's
    layer: tuple[Weight, ...]
    scalings: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    settings: Callable[[CheckpointConfig], Metadata] = _no_settings


def _phi3_settings(config: CheckpointConfig) -> Metadata:
    window = config.count("sliding_window") if config.values.get("sliding_window") else 0
    return {"attention.sliding_window": window}


def _granite_settings(config: CheckpointConfig) -> Metadata:
    return {
        "attention.scale": config.number("attention_multiplier", 1),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


def _granite_moe_settings(config: CheckpointConfig) -> Metadata:
    return _granite_settings(config) | {
        "expert_count": config.count("num_local_experts"),
        "expert_used_count": config.count("num_experts_per_tok"),
    }


_COMMON = (
    Weight("attn_norm", "input_layernorm", "hidden"),
    Weight("attn_output", "self_attn.o_proj", "hidden q"),
    Weight("ffn_norm", "post_attention_layernorm", "hidden"),
)
_Q = Weight("attn_q", "self_attn.q_proj", "q hidden")
_K = Weight("attn_k", "self_attn.k_proj", "kv hidden")
_V = Weight("attn_v", "self_attn.v_proj", "kv hidden")
_PAIRED_QKV = (replace(_Q, pick=_rotary_pairs), replace(_K, pick=_rotary_pairs), _V)
_QK_NORMS = (
    Weight("attn_q_norm", "self_attn.q_norm", "head"),
    Weight("attn_k_norm", "self_attn.k_norm", "head"),
)
_DOWN = Weight("ffn_down", "mlp.down_proj", "hidden feed_forward")
_MLP = (
    Weight("ffn_gate", "mlp.gate_proj", "feed_forward hidden"),
    Weight("ffn_up", "mlp.up_proj", "feed_forward hidden"),
    _DOWN,
)
_FUSED = (
    Weight("attn_qkv", "self_attn.qkv_proj", "qkv hidden"),
    Weight("ffn_up", "mlp.gate_up_proj", "gate_up hidden"),
    _DOWN,
)
_EXPERTS = (
    Weight("ffn_gate_inp", "block_sparse_moe.router.layer", "experts hidden"),
    Weight("ffn_gate_exps", "block_sparse_moe.input_linear", "experts gate_up hidden", _gate_half),
    Weight("ffn_up_exps", "block_sparse_moe.input_linear", "experts gate_up hidden", _up_half),
    Weight("ffn_down_exps", "block_sparse_moe.output_linear", "experts hidden feed_forward"),
)

_LLAMA = Architecture("llama", (*_COMMON, *_PAIRED_QKV, *_MLP), (*Architecture.scalings, "llama3"))
_ARCHITECTURES = {
    "LlamaForCausalLM": _LLAMA,
    "LLaMAForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": Architecture("qwen2", (*_COMMON, _Q, _K, _V, *_MLP)),
    "Qwen3ForCausalLM": Architecture("qwen3", (*_COMMON, _Q, _K, _V, *_QK_NORMS, *_MLP)),
    "Phi3ForCausalLM": Architecture(
        "phi3", (*_COMMON, *_FUSED), ("default", "longrope"), _phi3_settings
    ),
    "GraniteForCausalLM": Architecture("granite", _LLAMA.layer, settings=_granite_settings),
    "GraniteMoeForCausalLM": Architecture(
        "granitemoe", (*_COMMON, *_PAIRED_QKV, *_EXPERTS), settings=_granite_moe_settings
    ),
}
_FAMILIES = "Llama, Mistral, Qwen2, Qwen3, Phi-3, Granite, Granite MoE and BERT embeddings"
_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "auto-round": "AutoRound", "auto_round": "AutoRound"}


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


def find_architecture(config: Mapping[str, Any]) -> Architecture:
    """The rule for a config.json, or UnsupportedModelError."""
    check_purpose(config)
    if quantization := config.get("quantization_config") or config.get("quantization"):
        raise PrequantizedError(_method(quantization))
    names = config.get("architectures")
    name = str(
        names[0] if names and isinstance(names, list) else config.get("model_type", "unnamed")
    )
    if name not in _ARCHITECTURES:
        raise UnsupportedModelError(
            f"Tenuto cannot convert the {name:.60} architecture, only {_FAMILIES}. "
            "Use a GGUF build of the model."
        )
    architecture = _ARCHITECTURES[name]
    if (kind := scaling_kind(config)) not in architecture.scalings:
        raise unsupported_variant(name, f"{kind:.40} RoPE scaling")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise unsupported_variant(name, f"the activation {activation!s:.40}")
    return architecture


def _method(quantization: object) -> str:
    details = quantization if isinstance(quantization, Mapping) else {}
    if "autoround_version" in details:  # it also exports under the names of GPTQ and AWQ
        return "AutoRound"
    method = str(details.get("quant_method") or "another engine's method")[:40]
    return _METHODS.get(method.lower().removeprefix("intel/"), method)


def unsupported_variant(name: str, feature: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Tenuto cannot convert {name} with {feature}. Use a GGUF build of the model."
    )
