"""The plan for the image encoder of SmolVLM, Gemma 3 and Qwen3.5, as llama.cpp's mmproj file."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType as Type

from tenuto.store.convert.checkpoint import StoredTensor
from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes, text_config
from tenuto.store.convert.conversion import Conversion
from tenuto.store.convert.mixes import QUANTIZATIONS, Mix
from tenuto.store.convert.selection import Selection, Tensor
from tenuto.store.convert.weights import Weight, plus_one, unsupported_variant

_PARTS = re.compile(r"(?:model\.)?(?:vision_tower\.)?(?:vision_model\.|visual\.)?(.*)")
_ENCODER = re.compile(r"(model\.)?(vision_tower|vision_model|visual|connector|multi_modal_proj)")
_SIGLIP = {
    r"encoder\.layers\.": "v.blk.",
    r"self_attn\.(q|k|v|out)_proj": r"attn_\1",
    r"layer_norm(\d)": r"ln\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"embeddings\.(patch|position)_embedding": r"v.\1_embd",
    "post_layernorm": "v.post_ln",
    r"connector\.modality_projection\.proj": "mm.model.fc",
    r"multi_modal_projector\.mm_(input_projection|soft_emb_norm).weight": r"mm.\1.weight",
}
_QWEN = {
    r"blocks\.": "v.blk.",
    r"attn\.qkv": "attn_qkv",
    r"attn\.proj": "attn_out",
    r"norm(\d)": r"ln\1",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
    r"patch_embed\.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    r"merger\.norm": "v.post_ln",
    r"merger\.linear_fc1": "mm.0",
    r"merger\.linear_fc2": "mm.2",
}


class _Family(NamedTuple):
    kind: str  # mtmd's name
    renames: Mapping[str, str]
    settings: Callable[[CheckpointConfig, CheckpointConfig, Mapping[str, Any]], Metadata]


def _siglip(own: CheckpointConfig) -> Metadata:
    return {
        "block_count": own.count("num_hidden_layers", 12),
        "attention.head_count": own.count("num_attention_heads", 16),
        "image_size": own.count("image_size"),
    }


def _smolvlm(whole: CheckpointConfig, own: CheckpointConfig, options: Any) -> Metadata:
    size = options.get("size") if options.get("do_image_splitting", True) else None
    sides = CheckpointConfig(size if isinstance(size, dict) else {})
    return _siglip(own) | {
        "projector.scale_factor": whole.count("scale_factor", 2),
        "preproc_image_size": sides.count("longest_edge", own.count("image_size")),
    }


def _gemma3(whole: CheckpointConfig, own: CheckpointConfig, _: object) -> Metadata:
    patches, tokens = own.count("image_size") // own.count("patch_size"), "mm_tokens_per_image"
    return _siglip(own) | {
        "projector.scale_factor": patches // math.isqrt(whole.count(tokens, 256))
    }


def _qwen(_: CheckpointConfig, own: CheckpointConfig, __: object) -> Metadata:
    if own.values.get("deepstack_visual_indexes"):
        raise unsupported_variant("Qwen3.5", "a deep stack")
    return {
        "block_count": own.count("depth"),
        "attention.head_count": own.count("num_heads"),
        "image_size": math.isqrt(own.count("num_position_embeddings")) * own.count("patch_size"),
        "spatial_merge_size": own.count("spatial_merge_size", 2),
    }


_ENCODERS = {
    "idefics3": _Family("idefics3", _SIGLIP, _smolvlm),
    "smolvlm": _Family("idefics3", _SIGLIP, _smolvlm),
    "gemma3": _Family("gemma3", _SIGLIP, _gemma3),
    "qwen3_5": _Family("qwen3vl_merger", _QWEN, _qwen),
    "qwen3_5_moe": _Family("qwen3vl_merger", _QWEN, _qwen),
}


def plan_projector(
    config: Mapping[str, Any],
    options: Mapping[str, Any],
    stored: Mapping[str, StoredTensor],
    quantization: str | None,
) -> Conversion | None:
    """None if the checkpoint has no encoder that can be converted. This reads no tensor."""
    encoder, values = _ENCODERS.get(str(config.get("model_type"))), config.get("vision_config")
    own = {
        name: one for name, one in stored.items() if _ENCODER.match(name) and ".head." not in name
    }
    is_packed = any(one.dtype not in ("F32", "F16", "BF16") for one in own.values())
    if not (encoder and isinstance(values, dict) and own) or is_packed:
        return None
    vision, text = CheckpointConfig(values), CheckpointConfig(text_config(config))
    in_floats = quantization in ("F16", "BF16", "F32")
    mix = Mix(quantization if quantization and in_floats else "Q8_0", "clip", {}, "")
    sizes = Sizes.of(CheckpointConfig({"vocab_size": 1, "num_attention_heads": 1, **text.values}))
    tensors = [
        tensor
        for name, source in sorted(own.items())
        for tensor in _tensors(_renamed(name, encoder), source, QUANTIZATIONS[mix.name], sizes)
    ]
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    if not (widening := shapes.get("v.blk.0.ffn_up.weight")):
        return None
    colours = CheckpointConfig({"image_mean": [0.5] * 3, "image_std": [0.5] * 3, **options})
    settings = encoder.settings(CheckpointConfig(config), vision, options) | {
        "patch_size": vision.count("patch_size"),
        "feed_forward_length": widening[0],
        "embedding_length": widening[1],
        "projection_dim": sizes.hidden,
        "attention.layer_norm_epsilon": vision.number("layer_norm_eps", 1e-6),
        **{key: colours.numbers(key, 3) for key in ("image_mean", "image_std")},
    }
    metadata = {
        "general.type": "mmproj",
        "general.file_type": int(mix.file_type),
        "clip.has_vision_encoder": True,
        "clip.projector_type": encoder.kind,
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in settings.items()},
    }
    return Conversion(mix, metadata, tensors, [])


def _renamed(name: str, encoder: _Family) -> str:
    name = _PARTS.sub(r"\1", name, count=1)
    for pattern, new in encoder.renames.items():
        name = re.sub(pattern, new, name)
    return name


def _tensors(name: str, source: StoredTensor, kind: Type, sizes: Sizes) -> Iterator[Tensor]:
    shape, weight = source.shape, Weight(name, source.name, "")
    if len(shape) == 5:  # a convolution over two frames, of which mtmd has one tensor for each
        for frame, ending in enumerate(("", ".1")):
            one = replace(weight, pick=lambda rows, _, at=frame: rows[:, :, at])  # type: ignore[misc]
            selection = Selection(source.name, source, one, sizes)
            yield Tensor(name + ending, (*shape[:2], *shape[3:]), Type.F32, selection)
        return
    if len(shape) != 2 or "position_embd" in name:
        kind = Type.F32
    elif kind == Type.Q8_0 and (shape[1] % 32 or "input_projection" in name):  # it is transposed
        kind = Type.F16
    weight = replace(weight, change=plus_one) if "soft_emb_norm" in name else weight
    yield Tensor(name, shape, kind, Selection(source.name, source, weight, sizes, len(shape) == 1))
