"""Llama, and the models that differ from it in a detail: Mistral, SmolLM3, Granite and Phi-3."""

from dataclasses import replace

from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes
from tenuto.store.convert.weights import (
    COMMON,
    DOWN,
    MLP,
    Architecture,
    K,
    Q,
    Rows,
    V,
    Weight,
    expert_settings,
    experts,
    same,
    unsupported_variant,
)


def _rotary_pairs(rows: Rows, sizes: Sizes) -> Rows:
    """Checkpoints rotate a head's row i with row i + head / 2; these graphs rotate neighbours."""
    return rows.reshape(-1, 2, sizes.head // 2).swapaxes(1, 2).ravel()


def _smollm3(config: CheckpointConfig) -> Metadata:
    """llama.cpp leaves RoPE out of every fourth layer, whatever the file says."""
    layers, interval = config.count("num_hidden_layers"), config.count("no_rope_layer_interval", 4)
    rotated = config.values.get("no_rope_layers")
    if interval != 4 or (rotated and rotated != ([1, 1, 1, 0] * len(rotated))[:layers]):
        raise unsupported_variant("SmolLM3", "other layers without RoPE than every fourth")
    return {}


def _phi3(config: CheckpointConfig) -> Metadata:
    return {"attention.sliding_window": config.count_or_zero("sliding_window")}


def _granite(config: CheckpointConfig) -> Metadata:
    return {
        "attention.scale": config.number("attention_multiplier", 1),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


_ATTENTION = (*COMMON, replace(Q, pick=_rotary_pairs), replace(K, pick=_rotary_pairs), V)
_FUSED = (
    Weight("attn_qkv", "self_attn.qkv_proj", "qkv hidden"),
    Weight("ffn_up", "mlp.gate_up_proj", "2*feed_forward hidden"),
    DOWN,
)
_EXPERTS = (
    Weight("ffn_gate_inp", "block_sparse_moe.router.layer", "experts hidden"),
    *experts("block_sparse_moe", "input_linear", "output_linear"),
)

LLAMA = Architecture("llama", same(*_ATTENTION, *MLP), scalings=(*Architecture.scalings, "llama3"))
SMOLLM3 = Architecture(
    "smollm3",
    LLAMA.layer,
    _smollm3,
    defaults={"tie_word_embeddings": True, "rope_theta": 2e6},
    required={"use_sliding_window": (False,)},
)
SMOLVLM = replace(
    LLAMA,
    required={"model_type": ("llama",), "use_resampler": (False,), "qk_layer_norms": (False,)},
)
PHI3 = Architecture("phi3", same(*COMMON, *_FUSED), _phi3, ("default", "longrope"))
GRANITE = Architecture("granite", LLAMA.layer, _granite)
GRANITE_MOE = Architecture(
    "granitemoe",
    same(*_ATTENTION, *_EXPERTS),
    lambda config: _granite(config) | expert_settings(config),
)
