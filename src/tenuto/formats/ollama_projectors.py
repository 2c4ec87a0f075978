"""Takes the image encoder out of one of Ollama's builds, as the file that llama.cpp's mtmd reads.

The facts are from `llama/compat` in Ollama 0.33.
"""

import math
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from tenuto.core.errors import ModelFileError
from tenuto.core.files import MALFORMED, writing
from tenuto.formats.header import Header, TensorInfo, read_header, read_unrepaired
from tenuto.formats.ollama_builds import ENCODER

_CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_COPIED = (
    "block_count", "embedding_length", "image_size", "patch_size", "spatial_merge_size",
    "window_size", "attention.head_count", "attention.layer_norm_epsilon",
)  # fmt: skip
_RENAMES = {  # no two families have one name for different tensors
    r"^v\.(patch_embedding|patch_embed|patch_conv)\.": "v.patch_embd.",
    r"^v\.patch_embd_0\.weight": "v.patch_embd.weight",
    r"^v\.patch_embd_1\.weight": "v.patch_embd.weight.1",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm|merger\.ln_q)\.": "v.post_ln.",
    r"^v\.encoder_norm\.": "v.pre_ln.",
    r"^v\.merger\.(linear_fc1|mlp\.0)\.": "mm.0.",
    r"^v\.merger\.(linear_fc2|mlp\.2)\.": "mm.2.",
    r"^mm\.linear_(\d)\.": r"mm.\1.",
    r"^mm\.mm_": "mm.",
    r"^mm\.norm\.": "mm.input_norm.",
    r"\.merging_layer\.": ".",
    r"\.(?:layer_)?norm(\d)\.": r".ln\1.",
    r"\.attn_norm\.": ".ln1.",
    r"\.ffn_norm\.": ".ln2.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.linear_fc(\d)\.": r".fc\1.",
}


class _Tensor(NamedTuple):
    data: NDArray[Any]  # of floats, or else the bytes of each row
    kind: Type

    @property
    def floats(self) -> NDArray[np.float32]:
        return np.asarray(gguf.dequantize(self.data, self.kind), np.float32)


class _Encoder:
    """Keys are given without `clip.vision.`, and shapes are NumPy's."""

    def __init__(self, header: Header) -> None:
        self.header, self._file = header, np.memmap(header.paths[0], np.uint8, "r")
        own = (t for t in header.tensors if t.name.startswith(ENCODER))
        self.tensors = {_renamed(t.name): self.read(t) for t in own if t.name[:5] != "mm.a."}
        given = {key: header.get(f"vision.{key}") for key in _COPIED}
        self.settings: dict[str, Any] = {
            "attention.layer_norm_epsilon": 1e-6,
            "projection_dim": header.get("embedding_length"),
            "feed_forward_length": len(self.tensors["v.blk.0.ffn_up.weight"].data),
            **{key: value for key, value in given.items() if value},
        }
        self.colours: tuple[tuple[float, ...], ...] = (0.5,) * 3, (0.5,) * 3
        self.activation = "gelu"

    def read(self, tensor: TensorInfo) -> _Tensor:
        data, kind = self._file[tensor.offset_bytes :][: tensor.size_bytes], Type(tensor.type)
        dtype = {Type.F32: np.float32, Type.F16: np.float16}.get(kind, np.uint8)
        return _Tensor(data.view(dtype).reshape(*tensor.shape[:0:-1], -1), kind)

    def put(self, name: str, values: NDArray[np.float32]) -> None:
        is_small = not name.startswith("v.blk.") or values.ndim == 1
        dtype, kind = (np.float32, Type.F32) if is_small else (np.float16, Type.F16)
        self.tensors[name] = _Tensor(np.ascontiguousarray(values, dtype), kind)


def _gemma3(encoder: _Encoder) -> str:
    side = encoder.settings["image_size"] // encoder.settings["patch_size"]
    tokens = encoder.header.get("mm.tokens_per_image") or 256
    encoder.settings["projector.scale_factor"] = side // math.isqrt(tokens)
    return "gemma3"


def _gemma4(encoder: _Encoder) -> str:
    encoder.settings.setdefault("image_size", 224)
    encoder.colours, encoder.activation = ((0.0,) * 3, (1.0,) * 3), ""
    return "gemma4v"


def _mistral3(encoder: _Encoder) -> str:
    """mtmd rotates neighbouring rows, and ends each row of patches with the vector of a token."""
    header, heads = encoder.header, encoder.settings["attention.head_count"]
    encoder.settings["spatial_merge_size"] = header.get("spatial_merge_size", 2)
    encoder.settings["attention.layer_norm_epsilon"] = 1e-5
    encoder.colours, encoder.activation = _CLIP_COLOURS, "silu"
    for name, (data, kind) in encoder.tensors.items():
        if re.search(r"attn_[qk]\.weight", name):
            paired = data.reshape(heads, 2, -1, data.shape[-1]).swapaxes(1, 2)
            encoder.tensors[name] = _Tensor(paired.reshape(data.shape), kind)
    table, kind = encoder.read(next(t for t in header.tensors if t.name == "token_embd.weight"))
    encoder.put("v.token_embd.img_break", _Tensor(table[12], kind).floats)
    return "pixtral"


def _qwen25(encoder: _Encoder) -> str:
    encoder.settings.setdefault("image_size", 560)
    encoder.settings["n_wa_pattern"] = (
        encoder.header.get("vision.fullatt_block_indexes", [7])[0] + 1
    )
    encoder.colours, encoder.activation = _CLIP_COLOURS, "silu"
    return "qwen2.5vl_merger"


def _qwen3(encoder: _Encoder) -> str:
    """mtmd has Q, K and V in one tensor, and the patches of two frames in two."""
    settings, tensors = encoder.settings, encoder.tensors
    patch, layers = settings["patch_size"], range(settings["block_count"])
    settings["image_size"] = math.isqrt(len(tensors["v.position_embd.weight"].data)) * patch
    for at in (
        f"v.blk.{layer}.attn_{{}}.{part}" for layer in layers for part in ("weight", "bias")
    ):
        parts = [tensors.pop(at.format(letter)).floats for letter in "qkv"]
        encoder.put(at.format("qkv"), np.concatenate(parts))
    frames = tensors["v.patch_embd.weight"].floats.reshape(-1, 3, 2, patch, patch)
    encoder.put("v.patch_embd.weight", frames[:, :, 0])
    encoder.put("v.patch_embd.weight.1", frames[:, :, 1])
    stacked = encoder.header.get("vision.deepstack_visual_indexes") or ()
    settings["is_deepstack_layers"] = [layer in stacked for layer in layers]
    for name in list(tensors):
        if match := re.fullmatch(r"v\.deepstack_merger\.(\d+)\.(.*)", name):
            tensors[f"v.deepstack.{stacked[int(match[1])]}.{match[2]}"] = tensors.pop(name)
    return "qwen3vl_merger"


_RULES: dict[str, Callable[[_Encoder], str]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "qwen25vl": _qwen25,
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"), _qwen3),
}


def write_projector(model: Path, target: Path) -> Header:
    header = read_unrepaired(model)
    try:
        encoder = _Encoder(header)
        kind = _RULES[header.architecture](encoder)
    except MALFORMED as error:
        raise ModelFileError(
            f"The image encoder in {model} is incomplete ({error!s:.80}). Pull the model again."
        ) from error
    for name, tensor in encoder.tensors.items():
        if "_embd" in name or (tensor.data.ndim == 1 and tensor.kind != Type.F32):
            encoder.put(name, tensor.floats)
    colours = zip(("image_mean", "image_std"), map(list, encoder.colours), strict=True)
    metadata = {f"vision.{key}": value for key, value in (*encoder.settings.items(), *colours)}
    metadata |= {"has_vision_encoder": True, "projector_type": kind}
    metadata |= {f"use_{encoder.activation}": True} if encoder.activation else {}
    with writing(target), closing(gguf.GGUFWriter(target, "clip")) as writer:
        for key, value in metadata.items():
            form = gguf.GGUFValueType
            writer.add_key_value(
                f"clip.{key}", value, form.UINT32 if type(value) is int else form.get_type(value)
            )
        for name, tensor in encoder.tensors.items():
            writer.add_tensor(name, np.asarray(tensor.data), raw_dtype=tensor.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return read_header(target)


def _renamed(name: str) -> str:
    for pattern, new in _RENAMES.items():
        name = re.sub(pattern, new, name)
    return name
