"""The header that a safetensors checkpoint would have as a GGUF, as far as a plan reads it.

For an architecture that Tenuto cannot convert it is estimated: GGUF builds have these shapes too.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from tenuto.core.errors import ModelFileError
from tenuto.formats.header import TENSOR_TYPES, Header, TensorInfo
from tenuto.store.convert import parse_quantization
from tenuto.store.convert.checkpoint import StoredTensor
from tenuto.store.convert.config import invalid, text_config
from tenuto.store.convert.conversion import plan_weights
from tenuto.store.convert.methods import gather
from tenuto.store.convert.mixes import DEFAULT_QUANTIZATION, Mix
from tenuto.store.convert.projector import plan_projector

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]  # the row length last

_UNUSED = re.compile(r"vision|visual|audio|projector|attn\.(masked_)?bias")
_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.(.+?)(?:\.weight)?$")
_ROLES = {  # the first that matches; all others keep their names
    r"(embed_tokens|wte|embeddings|embed_in)\.weight": "token_embd",
    r"(lm_head|embed_out)\.weight": "output",
    r"experts\.(down_proj|w2)$|moe\.output_linear": "ffn_down_exps",
    r"experts\.(gate_proj|w1)$": "ffn_gate_exps",
    r"experts\.(up_proj|w3)$": "ffn_up_exps",
    r"experts\.gate_up_proj$|moe\.input_linear": "ffn_gate_up_exps",
    r"(mlp|moe)\.(gate|router|router\.layer)$": "ffn_gate_inp",
    r"(linear_attn|mixer|mamba)\.out_proj$": "ssm_out",
    r"(attn|attention)\.(o_proj|c_proj|out_proj|dense)$": "attn_output",
    r"attn\.k_proj$": "attn_k",
    r"attn\.v_proj$": "attn_v",
    r"attn\.(qkv_proj|c_attn)$": "attn_qkv",
    r"mlp\.down_proj$": "ffn_down",
}
_KEYS = {  # a GGUF's, and the names that config.json has for it
    "block_count": ("num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size",),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.sliding_window": ("sliding_window",),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "ssm.conv_kernel": ("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel"),
    "ssm.state_size": ("linear_key_head_dim", "mamba_d_state", "state_size"),
    "ssm.group_count": ("linear_num_key_heads", "mamba_n_groups", "n_groups"),
}
_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama"}


def header_after_conversion(
    config: Mapping[str, Any], stored: Mapping[str, StoredTensor], quant: str | None
) -> Header:
    """Reads no tensor, so the checkpoint may be on the hub."""
    plan = plan_weights(config, stored, quant and parse_quantization(quant), is_here=False)
    metadata = {key: tuple(v) if isinstance(v, list) else v for key, v in plan.metadata.items()}
    metadata |= {
        "general.architecture": plan.mix.architecture,
        "general.file_type": int(plan.file_type),
        "tokenizer.ggml.tokens": metadata[f"{plan.mix.architecture}.vocab_size"],
    }
    tensors = (TensorInfo(t.name, t.shape[::-1], int(t.kind), t.size_bytes) for t in plan.tensors)
    return Header(metadata, tuple(tensors), ())


def projector_after_conversion(
    config: Mapping[str, Any], stored: Mapping[str, StoredTensor], quant: str | None
) -> Header | None:
    if not (plan := plan_projector(config, {}, stored, quant and parse_quantization(quant))):
        return None
    tensors = (TensorInfo(t.name, t.shape[::-1], t.kind, t.size_bytes) for t in plan.tensors)
    return Header(plan.metadata | {"general.architecture": "clip"}, tuple(tensors), ())


def estimated_header(
    config: Mapping[str, Any], stored: Mapping[str, StoredTensor], quant: str | None
) -> Header:
    shapes = {name: one.shape for name, one in gather(stored, config, is_here=False).items()}
    config = text_config(config)
    kind = str(config.get("model_type", "llama")).removesuffix("_text").replace("_", "")
    architecture, keys, named = _ARCHITECTURES.get(kind, kind), _keys(config), _renamed(shapes)
    if not (table := named.get((None, "token_embd"))):
        raise ModelFileError("The checkpoint has no table of embeddings. Plan a GGUF build of it.")
    keys["ssm.inner_size"] = next((s[-1] for (_, role), s in named.items() if role == "ssm_out"), 0)
    mix = Mix(
        parse_quantization(quant) if quant else DEFAULT_QUANTIZATION,
        architecture,
        keys,
        "output" if (None, "output") in named else "token_embd",
    )
    metadata = {
        "general.architecture": architecture,
        "general.file_type": int(mix.file_type),
        "tokenizer.ggml.tokens": table[0],
        **{f"{architecture}.{key}": value for key, value in keys.items()},
    }
    return Header(
        metadata, tuple(_tensor(*place, shape, mix) for place, shape in named.items()), ()
    )


def _keys(config: Mapping[str, Any]) -> dict[str, int]:
    counts = {key: n for key, n in config.items() if type(n) is int and 0 < n < 2**31}
    keys = {key: counts[n] for key, names in _KEYS.items() for n in names[::-1] if n in counts}
    for required in ("block_count", "embedding_length"):
        if required not in keys:
            raise invalid(_KEYS[required][0], "a positive whole number")
    if config.get("use_sliding_window") is False:
        keys.pop("attention.sliding_window", None)
    if rank := counts.get("kv_lora_rank"):  # latent attention
        key_length = rank + counts.get("qk_rope_head_dim", 0)
        latent = {"head_count_kv": 1, "key_length": key_length, "value_length": rank}
        keys |= {f"attention.{key}": n for key, n in (latent | {"key_length_mla": 1}).items()}
    return keys


def _renamed(shapes: Shapes) -> dict[tuple[int | None, str], tuple[int, ...]]:
    """The shapes by layer and role."""
    named: dict[tuple[int | None, str], tuple[int, ...]] = {}
    for name, shape in shapes.items():
        if shape and min(shape) > 0 and not _UNUSED.search(name):
            layer = _IN_LAYER.search(name)
            own = layer[2] if layer else name
            role = next((role for pattern, role in _ROLES.items() if re.search(pattern, own)), own)
            named[int(layer[1]) if layer else None, role] = shape
    return named


def _tensor(layer: int | None, role: str, shape: tuple[int, ...], mix: Mix) -> TensorInfo:
    kind = int(mix.type_of(role, layer or 0, shape))
    _, block_weights, block_bytes = TENSOR_TYPES[kind]
    name = f"{role}.weight" if layer is None else f"blk.{layer}.{role}.weight"
    return TensorInfo(name, shape[::-1], kind, math.prod(shape) // block_weights * block_bytes)
