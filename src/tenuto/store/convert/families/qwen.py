"""Qwen. From Qwen3-Next on, most layers have a gated delta net in place of attention."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes, invalid
from tenuto.store.convert.rope import rope_section
from tenuto.store.convert.weights import (
    ATTENTION_NORM,
    COMMON,
    FINAL_NORM,
    K_NORM,
    MLP,
    OUTPUT,
    POST_ATTENTION_NORM,
    Q_NORM,
    Architecture,
    K,
    Q,
    Rows,
    V,
    Weight,
    expert_settings,
    experts,
    plus_one,
    same,
    unsupported_variant,
)


def _by_key_head(rows: Rows, sizes: Sizes) -> list[Rows]:
    """Qwen3-Next stores q, k, v and z for one key head after the other."""
    key, values = sizes.keys // sizes.key_heads, sizes.values // sizes.key_heads
    ends = [key, 2 * key, 2 * key + values]
    return [part.ravel() for part in np.split(rows.reshape(sizes.key_heads, -1), ends, axis=1)]


def _qkv(rows: Rows, sizes: Sizes) -> Rows:
    return np.concatenate(_by_key_head(rows, sizes)[:3])


def _z(rows: Rows, sizes: Sizes) -> Rows:
    return _by_key_head(rows, sizes)[3]


def _tiled(rows: Rows, sizes: Sizes) -> Rows:
    """Qwen3.5 stores a key head's value heads together. Its graph wants one of each in turn."""
    return rows.reshape(sizes.key_heads, -1, rows.size // sizes.value_heads).swapaxes(0, 1).ravel()


def _values_tiled(rows: Rows, sizes: Sizes) -> Rows:
    keys, values = np.split(rows.ravel(), [2 * sizes.keys])
    return np.concatenate([keys, _tiled(values, sizes)])


_CONVOLUTION = Weight(
    "ssm_conv1d", "linear_attn.conv1d", "channels 1 kernel", lambda r, _: r.ravel()
)
_STEP = Weight("ssm_dt", "linear_attn.dt_bias", "value_heads", suffixes=(".bias", ""))
_DECAY = Weight(
    "ssm_a", "linear_attn.A_log", "value_heads", change=lambda a: -np.exp(a), suffixes=("", "")
)
_STATE_NORM = Weight("ssm_norm", "linear_attn.norm", "state")
_STATE_OUTPUT = Weight("ssm_out", "linear_attn.out_proj", "hidden values")
_NEXT_DELTA_NET = (
    Weight("attn_qkv", "linear_attn.in_proj_qkvz", "qkvz hidden", _qkv),
    Weight("attn_gate", "linear_attn.in_proj_qkvz", "qkvz hidden", _z),
    Weight("ssm_ba", "linear_attn.in_proj_ba", "2*value_heads hidden"),
    *(_CONVOLUTION, _STEP, _DECAY, _STATE_NORM, _STATE_OUTPUT),
)
_TILED_DELTA_NET = (
    Weight("attn_qkv", "linear_attn.in_proj_qkv", "channels hidden", _values_tiled),
    Weight("attn_gate", "linear_attn.in_proj_z", "values hidden", _tiled),
    Weight("ssm_beta", "linear_attn.in_proj_b", "value_heads hidden", _tiled),
    Weight("ssm_alpha", "linear_attn.in_proj_a", "value_heads hidden", _tiled),
    replace(_CONVOLUTION, pick=_values_tiled),
    replace(_STEP, pick=_tiled),
    replace(_DECAY, pick=_tiled),
    _STATE_NORM,
    replace(_STATE_OUTPUT, pick_columns=_tiled),
)
_NORMS = [replace(norm, change=plus_one) for norm in (ATTENTION_NORM, POST_ATTENTION_NORM)]
_GATED_ATTENTION = (
    *(replace(Q, shape="2*q hidden"), K, V, OUTPUT),
    *(replace(norm, change=plus_one) for norm in (Q_NORM, K_NORM)),
)
_EXPERTS = (Weight("ffn_gate_inp", "mlp.gate", "experts hidden"), *experts("mlp.experts"))
_WITH_SHARED_EXPERT = (
    *_EXPERTS,
    Weight("ffn_gate_inp_shexp", "mlp.shared_expert_gate", "1 hidden"),
    Weight("ffn_gate_shexp", "mlp.shared_expert.gate_proj", "shared_expert hidden"),
    Weight("ffn_up_shexp", "mlp.shared_expert.up_proj", "shared_expert hidden"),
    Weight("ffn_down_shexp", "mlp.shared_expert.down_proj", "hidden shared_expert"),
)


def _is_recurrent(config: CheckpointConfig, layer: int) -> bool:
    return not config.attends_to_all(layer, config.count("full_attention_interval", 4))


def _hybrid_layer(
    delta_net: Sequence[Weight], rest: Sequence[Weight], config: CheckpointConfig, layer: int
) -> Sequence[Weight]:
    return (*_NORMS, *(delta_net if _is_recurrent(config, layer) else _GATED_ATTENTION), *rest)


def _hybrid_settings(config: CheckpointConfig) -> Metadata:
    sizes = Sizes.of(config)
    if config.count("linear_key_head_dim") != config.count("linear_value_head_dim"):
        raise unsupported_variant("a delta net", "keys and values of different sizes")
    if sizes.value_heads % config.count("linear_num_key_heads"):
        raise invalid("linear_num_value_heads", "a multiple of linear_num_key_heads")
    settings = {
        "ssm.conv_kernel": config.count("linear_conv_kernel_dim"),
        "ssm.state_size": sizes.state,
        "ssm.group_count": sizes.key_heads,
        "ssm.time_step_rank": config.count("linear_num_value_heads"),
        "ssm.inner_size": sizes.values,
        "attention.recurrent_layers": [_is_recurrent(config, i) for i in range(sizes.layers)],
    }
    if not sizes.experts:
        return settings
    shared = {"expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size")}
    return settings | expert_settings(config) | shared


def _qwen35_settings(config: CheckpointConfig) -> Metadata:
    rope = CheckpointConfig({"mrope_section": [11, 11, 10], **rope_section(config.values)})
    sections = [*map(int, rope.numbers("mrope_section", 3)), 0]
    return _hybrid_settings(config) | {"rope.dimension_sections": sections}


_ALL_SPARSE = {"norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)}

QWEN2 = Architecture("qwen2", same(*COMMON, Q, K, V, *MLP))
QWEN3 = Architecture("qwen3", same(*COMMON, Q, K, V, Q_NORM, K_NORM, *MLP))
QWEN3_MOE = Architecture(
    "qwen3moe",
    same(*COMMON, Q, K, V, Q_NORM, K_NORM, *_EXPERTS),
    expert_settings,
    defaults={"norm_topk_prob": False},
    required=_ALL_SPARSE,
)
QWEN3_NEXT = Architecture(
    "qwen3next",
    partial(_hybrid_layer, _NEXT_DELTA_NET, _WITH_SHARED_EXPERT),
    _hybrid_settings,
    outer=(replace(FINAL_NORM, change=plus_one),),
    defaults={"partial_rotary_factor": 0.25},
    required=_ALL_SPARSE,
    head=(*_NORMS, *_GATED_ATTENTION, *_WITH_SHARED_EXPERT),
)
QWEN35 = replace(
    QWEN3_NEXT,
    name="qwen35",
    layer=partial(_hybrid_layer, _TILED_DELTA_NET, MLP),
    settings=_qwen35_settings,
    head=(*_NORMS, *_GATED_ATTENTION, *MLP),
)
QWEN35_MOE = replace(
    QWEN35,
    name="qwen35moe",
    layer=partial(_hybrid_layer, _TILED_DELTA_NET, _WITH_SHARED_EXPERT),
    head=QWEN3_NEXT.head,
)
