"""Random-weight models with the shapes of large ones: python benchmarks/shapes.py SHAPE FILE

They take the same memory and time as real models of those types, and write nonsense. `--layers`
makes one shorter. `--sparse` leaves the weights as a hole, which is enough for `tenuto plan`.
"""

import argparse
import math
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

_POOL_BLOCKS = 2**20  # random blocks of one type and scale, from which every tensor is cut
_VALUE_TYPES = {
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    list: gguf.GGUFValueType.ARRAY,
}


def _q4_0(name, _):
    """As llama.cpp's quantizer chooses for Q4_0."""
    return Kind.Q6_K if name == "output" else Kind.Q4_0


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    vocabulary: int
    keys: dict
    layer: Callable[[int], dict]  # the shapes of a layer's tensors, the row length last
    extras: tuple = ()  # (name, shape) of tensors outside the layers
    kind: Callable[[str, int], Kind] = _q4_0  # of a matrix, from its name and its place in the file
    tied: bool = False  # the embeddings are the output too


def _keys(context, width, hidden, heads, kv_heads):
    return {
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }


def _feed_forward(width, hidden, suffix="", experts=()):
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{name}{suffix}": (*experts, *shape) for name, shape in shapes.items()}


def _llama_layer(_):
    attention = {f"attn_{name}": (5120, 5120) for name in ("q", "k", "v", "output")}
    return {"attn_norm": (5120,), **attention, "ffn_norm": (5120,), **_feed_forward(5120, 13824)}


def _phi_layer(_):
    return {
        "attn_norm": (3072,),
        "attn_qkv": (9216, 3072),
        "attn_output": (3072, 3072),
        "ffn_norm": (3072,),
        "ffn_up": (16384, 3072),
        "ffn_down": (3072, 8192),
    }


def _qwen_layer(index):
    attention = {
        "attn_q": (8192, 2048),  # with its gate
        "attn_k": (512, 2048),
        "attn_v": (512, 2048),
        "attn_output": (2048, 4096),
        "attn_q_norm": (256,),
        "attn_k_norm": (256,),
    }
    delta_net = {
        "attn_qkv": (8192, 2048),
        "attn_gate": (4096, 2048),
        "ssm_conv1d": (8192, 4),
        "ssm_dt.bias": (32,),
        "ssm_a": (32,),
        "ssm_ba": (64, 2048),
        "ssm_norm": (128,),
        "ssm_out": (2048, 4096),
    }
    return {
        "attn_norm": (2048,),
        **(attention if index % 4 == 3 else delta_net),
        "post_attention_norm": (2048,),
        "ffn_gate_inp": (512, 2048),
        **_feed_forward(2048, 512, "_exps", (512,)),
        "ffn_gate_inp_shexp": (2048,),
        **_feed_forward(2048, 512, "_shexp"),
    }


def _qwen35_layer(index, heads, feed_forward):
    """It has twice as many heads in its delta nets."""
    inner = heads * 256
    if index % 4 == 3:
        mixer = {"attn_q": (2 * inner, 2048), "attn_k": (512, 2048), "attn_v": (512, 2048)}
        mixer |= {"attn_output": (2048, inner), "attn_q_norm": (256,), "attn_k_norm": (256,)}
    else:
        channels, each = 4096 + inner, 2 * heads
        mixer = {"attn_qkv": (channels, 2048), "attn_gate": (inner, 2048)}
        mixer |= {"ssm_conv1d": (channels, 4), "ssm_dt.bias": (each,), "ssm_a": (each,)}
        mixer |= {"ssm_alpha": (each, 2048), "ssm_beta": (each, 2048)}
        mixer |= {"ssm_norm": (128,), "ssm_out": (2048, inner)}
    return mixer | {"attn_norm": (2048,), "post_attention_norm": (2048,)} | feed_forward


def _qwen35_keys(heads, hidden, **more):
    mixer = {key: value for key, value in _QWEN_KEYS.items() if not key.startswith("expert")}
    own = {"ssm.time_step_rank": 2 * heads, "ssm.inner_size": 256 * heads}
    own["rope.dimension_sections"] = [11, 11, 10, 0]
    return _keys(32768, 2048, hidden, heads, 2) | mixer | own | more


def _small_llama_layer(_):
    rows = {"q": 2048, "k": 512, "v": 512, "output": 2048}
    attention = {f"attn_{name}": (count, 2048) for name, count in rows.items()}
    return attention | {"attn_norm": (2048,), "ffn_norm": (2048,)} | _feed_forward(2048, 8192)


def _q4_k_m(name, place):
    is_finer = name == "token_embd" or (name.endswith("ffn_down") and place % 2)
    return Kind.Q6_K if is_finer else Kind.Q4_K


def _iq_experts(name, _):
    if name.endswith("_exps"):
        return Kind.IQ4_XS if "down" in name else Kind.IQ3_S
    return Kind.Q6_K if name == "token_embd" else Kind.Q8_0


def _iq_mix(name, place):
    in_turn = ["IQ3_XXS", "IQ2_S", "IQ3_S", "IQ3_XXS", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "Q4_K"]
    return Kind.Q4_K if name == "token_embd" else Kind[in_turn[place % 8]]


_MIXTURE = _feed_forward(2048, 512, "_exps", (256,)) | _feed_forward(2048, 512, "_shexp")
_MIXTURE |= {"ffn_gate_inp": (256, 2048), "ffn_gate_inp_shexp": (2048,)}
_PHI_KEYS = {"rope.dimension_count": 96, "rope.scaling.original_context_length": 4096}
_PHI_ROPE = (("rope_factors_long", (48,)), ("rope_factors_short", (48,)))
_QWEN_KEYS = {
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.dimension_count": 64,
    "rope.freq_base": 1e7,
    "expert_count": 512,
    "expert_used_count": 10,
    "expert_feed_forward_length": 512,
    "expert_shared_feed_forward_length": 512,
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}
SHAPES = {
    "llama-2-13b": Shape("llama", 40, 32000, _keys(4096, 5120, 13824, 40, 40), _llama_layer),
    "phi-3.5-mini": Shape(
        "phi3", 32, 32064, _keys(131072, 3072, 8192, 32, 32) | _PHI_KEYS, _phi_layer, _PHI_ROPE
    ),
    "qwen3-next-80b": Shape(
        "qwen3next", 48, 151936, _keys(262144, 2048, 5120, 16, 2) | _QWEN_KEYS, _qwen_layer
    ),
    "hybrid": Shape(  # Qwen3.5-2B
        "qwen35",
        24,
        248320,
        _qwen35_keys(8, 6144),
        partial(_qwen35_layer, heads=8, feed_forward=_feed_forward(2048, 6144)),
        kind=_q4_k_m,
        tied=True,
    ),
    "hybrid-moe": Shape(  # some layers of Qwen3.5's mixtures, with a smaller vocabulary
        "qwen35moe",
        8,
        49152,
        _qwen35_keys(
            16,
            512,
            expert_count=256,
            expert_used_count=8,
            expert_feed_forward_length=512,
            expert_shared_feed_forward_length=512,
        ),
        partial(_qwen35_layer, heads=16, feed_forward=_MIXTURE),
        kind=_iq_experts,
        tied=True,
    ),
    "iq-mix": Shape(
        "llama",
        12,
        49152,
        _keys(32768, 2048, 8192, 32, 8),
        _small_llama_layer,
        kind=_iq_mix,
        tied=True,
    ),
}
_HEAD = SHAPES["hybrid"].layer(3) | {"nextn.eh_proj": (2048, 4096)}
_HEAD |= {f"nextn.{name}": (2048,) for name in ("enorm", "hnorm", "shared_head_norm")}
SHAPES["hybrid-head"] = replace(
    SHAPES["hybrid"],
    layers=25,
    keys=SHAPES["hybrid"].keys | {"nextn_predict_layers": 1},
    layer=lambda index: _HEAD if index == 24 else SHAPES["hybrid"].layer(index),
)


def write_shape(name, path, layers=None, *, sparse=False):
    """Writes the model `SHAPES[name]` to `path`, and returns the path."""
    shape, path = SHAPES[name], Path(path)
    layers = layers or shape.layers
    tensors = _tensors(shape, layers)
    with closing(gguf.GGUFWriter(path, shape.architecture)) as writer:
        if shape.kind is _q4_0:
            writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
        for key, value in (shape.keys | {"block_count": layers}).items():
            writer.add_key_value(f"{shape.architecture}.{key}", value, _VALUE_TYPES[type(value)])
        _add_vocabulary(writer, shape.vocabulary)
        for tensor in tensors:
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype(np.float32), tensor.size_bytes, tensor.kind
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    random = np.random.default_rng(0)
    with path.open("r+b") as file:
        end = _aligned(file.seek(0, os.SEEK_END))
        for tensor in tensors:
            file.seek(end)
            file.writelines(() if sparse else tensor.chunks(random))
            end += _aligned(tensor.size_bytes)
        file.truncate(end)
    return path


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    kind: Kind

    @property
    def size_bytes(self):
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))

    def chunks(self, random):
        """A product keeps the size of its input, and the embedding outweighs what a layer adds. So
        logits stay finite, and the choice of experts follows the token as in a trained model."""
        spread = 4.0 if self.name == "token_embd.weight" else self.shape[-1] ** -0.5
        if self.kind == Kind.F32:
            values = spread * random.standard_normal(self.shape, np.float32)
            if "norm" in self.name or "rope_factors" in self.name:
                values = np.ones_like(values)
            yield (-abs(values) if self.name.endswith("ssm_a") else values).tobytes()
            return
        pool = _random_blocks(self.kind, spread)
        left = self.size_bytes // pool.shape[1]
        while left:
            blocks = pool[random.integers(len(pool) // 2) :][:left]
            left -= len(blocks)
            yield blocks.data


@cache
def _random_blocks(kind, spread):
    """Any bytes are valid codes. Only the scale, an F16 at one end of a block, needs choosing."""
    random = np.random.default_rng(1)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(_POOL_BLOCKS * 32 // values, size), dtype=np.uint8)
    scale = np.s_[:, -2:] if kind == Kind.Q6_K else np.s_[:, :2]
    blocks[scale] = np.ones(1, "<f2").view(np.uint8)
    if kind == Kind.Q4_K:
        blocks[:, 2:4] = 0  # its minima have a scale of their own
    codes_spread = np.sqrt(np.mean(gguf.dequantize(blocks[:256], kind) ** 2))
    signs = random.choice([-1, 1], (len(blocks), 1))  # the codes' mean is not 0
    blocks[scale] = (signs * spread / codes_spread).astype("<f2").view(np.uint8)
    return blocks


def _tensors(shape, layers):
    width = shape.keys["embedding_length"]
    table = (shape.vocabulary, width)
    shapes = {"token_embd": table, "output_norm": (width,), "output": table, **dict(shape.extras)}
    for index in range(layers):
        shapes |= {f"blk.{index}.{name}": size for name, size in shape.layer(index).items()}
    if shape.tied:
        del shapes["output"]
    tensors = []
    for place, (name, size) in enumerate(shapes.items()):
        is_float = len(size) == 1 or "gate_inp" in name or "conv1d" in name
        whole_name = name if name.endswith((".bias", "ssm_a")) else f"{name}.weight"
        tensors.append(_Tensor(whole_name, size, Kind.F32 if is_float else shape.kind(name, place)))
    return tensors


def _add_vocabulary(writer, size):
    types = gguf.TokenType
    fixed = {"<unk>": types.UNKNOWN, "<s>": types.CONTROL, "</s>": types.CONTROL}
    fixed |= {f"<0x{byte:02X}>": types.BYTE for byte in range(256)}
    words = [f"▁{number:x}" for number in range(size - len(fixed))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*fixed, *words])
    writer.add_token_types([*fixed.values(), *[types.NORMAL] * len(words)])


def _aligned(size_bytes):
    return gguf.GGUFWriter.ggml_pad(size_bytes, gguf.GGUF_DEFAULT_ALIGNMENT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, help="default: as many as the real model has")
    parser.add_argument("--sparse", action="store_true", help="write only the header")
    arguments = parser.parse_args()
    write_shape(arguments.shape, arguments.file, arguments.layers, sparse=arguments.sparse)
