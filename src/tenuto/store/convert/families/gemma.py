"""Gemma 3 and 4. Most layers see only a sliding window, and have a RoPE of their own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tenuto.core.files import MALFORMED
from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes, invalid
from tenuto.store.convert.rope import rope_section
from tenuto.store.convert.weights import (
    ATTENTION_NORM,
    FINAL_NORM,
    K_NORM,
    MLP,
    OUTPUT,
    POST_ATTENTION_NORM,
    Q_NORM,
    Architecture,
    K,
    Q,
    V,
    Weight,
    expert_settings,
    experts,
    plus_one,
    same,
    unsupported_variant,
)

_NORMS = (
    ATTENTION_NORM,
    POST_ATTENTION_NORM,
    Weight("ffn_norm", "pre_feedforward_layernorm", "hidden"),
    Weight("post_ffw_norm", "post_feedforward_layernorm", "hidden"),
    Q_NORM,
)
_LAYER_SCALE = Weight("layer_output_scale", "layer_scalar", "1", suffixes=(".weight", ""))
_EXPERTS = (
    Weight("ffn_gate_inp", "router.proj", "experts hidden"),
    Weight("ffn_gate_inp", "router.scale", "hidden", suffixes=(".scale", "")),
    Weight("ffn_down_exps", "router.per_expert_scale", "experts", suffixes=(".scale", "")),
    Weight("pre_ffw_norm_2", "pre_feedforward_layernorm_2", "hidden"),
    Weight("post_ffw_norm_1", "post_feedforward_layernorm_1", "hidden"),
    Weight("post_ffw_norm_2", "post_feedforward_layernorm_2", "hidden"),
    *experts("experts"),
)
# The small models have a second embedding, with a part for each layer.
_LAYER_INPUT = (
    Weight("inp_gate", "per_layer_input_gate", "layer_input hidden"),
    Weight("proj", "per_layer_projection", "hidden layer_input"),
    Weight("post_norm", "post_per_layer_input_norm", "hidden"),
)
_LAYER_INPUTS = (
    Weight("per_layer_token_embd", "model.embed_tokens_per_layer", "vocabulary layers*layer_input"),
    Weight("per_layer_model_proj", "model.per_layer_model_projection", "layers*layer_input hidden"),
    Weight("per_layer_proj_norm", "model.per_layer_projection_norm", "layer_input"),
)


def _slides(config: CheckpointConfig, layer: int) -> bool:
    return not config.attends_to_all(layer, config.count("sliding_window_pattern", 6))


def _settings(config: CheckpointConfig) -> Metadata:
    local = CheckpointConfig(rope_section(config.values, "sliding_attention"))
    layers = range(config.count("num_hidden_layers"))
    settings = {
        "attention.sliding_window": config.count("sliding_window"),
        "attention.sliding_window_pattern": [_slides(config, layer) for layer in layers],
        "rope.freq_base_swa": local.number(
            "rope_theta", config.number("rope_local_base_freq", 1e4)
        ),
    }
    if config.has("final_logit_softcapping"):
        settings["final_logit_softcapping"] = config.number("final_logit_softcapping")
    return settings


def _gemma3_settings(config: CheckpointConfig) -> Metadata:
    """llama.cpp has no key for the scale of attention, and knows the 27B by its 62 layers."""
    sizes = Sizes.of(config)
    usual = sizes.hidden // sizes.heads if sizes.layers == 62 else sizes.head
    if config.number("query_pre_attn_scalar") != usual:
        raise unsupported_variant("Gemma 3", f"a query_pre_attn_scalar other than {usual}")
    return _settings(config)


def _shares(config: CheckpointConfig, layer: int) -> bool:
    """The last so many layers read the keys and values of earlier ones."""
    return layer >= config.count("num_hidden_layers") - config.count_or_zero("num_kv_shared_layers")


def _gemma4_layer(config: CheckpointConfig, layer: int) -> Sequence[Weight]:
    keys = [replace(weight, optional=_shares(config, layer)) for weight in (K, K_NORM, V)]
    if config.values.get("attention_k_eq_v") and not _slides(config, layer):
        keys.pop()
    sparse = _EXPERTS if config.values.get("enable_moe_block") else ()
    own_input = _LAYER_INPUT if config.values.get("hidden_size_per_layer_input") else ()
    return (*_NORMS, Q, *keys, OUTPUT, *MLP, _LAYER_SCALE, *sparse, *own_input)


def _gemma4_sizes(config: CheckpointConfig, sizes: Sizes, layer: int) -> Sizes:
    """Newer configs list what differs in each layer. Older ones have keys for the global layers."""
    values: dict[str, Any] = dict(config.values)
    if config.has("per_layer_config"):
        try:
            values |= {int(i): own for i, own in values["per_layer_config"].items()}.get(layer, {})
        except MALFORMED as error:
            raise invalid("per_layer_config", "an object for each layer's number") from error
    elif not _slides(config, layer):
        values["head_dim"] = config.count("global_head_dim", 512)
        if values.get("attention_k_eq_v"):
            values["num_key_value_heads"] = config.count("num_global_key_value_heads")
    if values.get("use_double_wide_mlp") and _shares(config, layer):
        values["intermediate_size"] = 2 * sizes.feed_forward
    return Sizes.of(CheckpointConfig(values))


def _gemma4_settings(config: CheckpointConfig) -> Metadata:
    local = Sizes.of(config)
    each = [_gemma4_sizes(config, local, layer) for layer in range(local.layers)]
    settings = _settings(config) | {
        "attention.shared_kv_layers": config.count_or_zero("num_kv_shared_layers"),
        "attention.head_count_kv": [sizes.kv_heads for sizes in each],
        "feed_forward_length": [sizes.feed_forward for sizes in each],
        "embedding_length_per_layer_input": local.layer_input,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: each[-1].head, f"{key}_swa": local.head}  # the last layer is global
    return settings | (expert_settings(config) if config.values.get("enable_moe_block") else {})


def _assistant_settings(config: CheckpointConfig) -> Metadata:
    return _gemma4_settings(config) | {
        "embedding_length_out": config.count("backbone_hidden_size"),
        "nextn_predict_layers": config.count("num_hidden_layers"),
    }


GEMMA3 = Architecture(
    "gemma3",
    same(*(replace(norm, change=plus_one) for norm in (*_NORMS, K_NORM)), Q, K, V, OUTPUT, *MLP),
    _gemma3_settings,
    ("default", "linear"),
    outer=(replace(FINAL_NORM, change=plus_one),),
    defaults={
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    required={
        "hidden_act": ("gelu_pytorch_tanh",),
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attn_logit_softcapping": (),
        "use_bidirectional_attention": (False, "vision"),
    },
    tokenizer={"add_space_prefix": False},
)
GEMMA4 = replace(
    GEMMA3,
    name="gemma4",
    layer=_gemma4_layer,
    settings=_gemma4_settings,
    scalings=("proportional",),
    outer=(FINAL_NORM, *(replace(weight, optional=True) for weight in _LAYER_INPUTS)),
    layer_sizes=_gemma4_sizes,
    defaults={"tie_word_embeddings": True},
    tokenizer={"add_space_prefix": False, "model": "gemma4"},
)
GEMMA4_ASSISTANT = replace(
    GEMMA4,
    name="gemma4-assistant",
    layer=same(*_NORMS, Q, OUTPUT, *MLP, _LAYER_SCALE),
    settings=_assistant_settings,
    outer=(
        FINAL_NORM,
        Weight("nextn.pre_projection", "pre_projection", "hidden 2*backbone"),
        Weight("nextn.post_projection", "post_projection", "backbone hidden"),
    ),
)
