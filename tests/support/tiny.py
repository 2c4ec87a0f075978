"""Small GGUF models with random weights, one for each kind of graph and of state."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from support.checkpoints import CHAT_TEMPLATE
from tenuto.backend.quantize import quantize

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD, EXPERTS, LAYERS = 256, 256, 4, 2, 64, 4, 2
WINDOW = 16
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = len(SPECIAL) + 256 + 1  # no multiple of any vector's lanes

_ATTENTION = {
    "attn_norm": (WIDTH,),
    "attn_q": (HEADS * HEAD, WIDTH),
    "attn_k": (KV_HEADS * HEAD, WIDTH),
    "attn_v": (KV_HEADS * HEAD, WIDTH),
    "attn_output": (WIDTH, HEADS * HEAD),
}
_FEED_FORWARD = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
_DENSE = {f"ffn_{name}": shape for name, shape in _FEED_FORWARD.items()}
_SPARSE = {f"{name}_exps": (EXPERTS, *shape) for name, shape in _DENSE.items()}
_SPARSE["ffn_gate_inp"] = (EXPERTS, WIDTH)
_NORM = {"ffn_norm": (WIDTH,)}
_EXPERT_KEYS = {"expert_count": EXPERTS, "expert_used_count": 2}
_NEXT = {
    "attn_norm": (WIDTH,),
    "post_attention_norm": (WIDTH,),
    "ffn_gate_inp_shexp": (WIDTH,),
    **_SPARSE,
    **{f"{name}_shexp": shape for name, shape in _DENSE.items()},
}
_DELTA_NET = {
    "attn_qkv": (256, WIDTH),
    "attn_gate": (128, WIDTH),
    "ssm_conv1d": (256, 4),
    "ssm_dt.bias": (4,),
    "ssm_a": (4,),
    "ssm_ba": (8, WIDTH),
    "ssm_norm": (32,),
    "ssm_out": (WIDTH, 128),
}
_GATED = {"attn_q": (2 * HEADS * HEAD, WIDTH), "attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
_SANDWICH = {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}

# architecture: (its keys, the tensors of each layer)
ARCHITECTURES = {
    "llama": ({}, [_ATTENTION | _NORM | _DENSE] * LAYERS),
    "granitemoe": (_EXPERT_KEYS | {"logit_scale": 1.0}, [_ATTENTION | _NORM | _SPARSE] * LAYERS),
    "gemma2": (  # a sliding window and soft-capping
        {"attention.sliding_window": WINDOW, "attn_logit_softcapping": 5.0},
        [_ATTENTION | _NORM | _DENSE | _SANDWICH] * LAYERS,
    ),
    "qwen3next": (  # a recurrent hybrid
        _EXPERT_KEYS
        | {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 32}
        | {"ssm.time_step_rank": 4, "ssm.group_count": 2, "full_attention_interval": 2}
        | {"expert_feed_forward_length": HIDDEN},
        [_NEXT | _DELTA_NET, _NEXT | _ATTENTION | _GATED],
    ),
}
_MAMBA = {
    "attn_norm": (WIDTH,),
    "ssm_in": (2 * 128 + 2 * 32 + 4, WIDTH),
    "ssm_conv1d": (128 + 2 * 32, 4),
    "ssm_conv1d.bias": (128 + 2 * 32,),
    "ssm_dt.bias": (4,),
    "ssm_a": (4, 1),
    "ssm_d": (4, 1),
    "ssm_norm": (128,),
    "ssm_out": (WIDTH, 128),
}
_SHORT_CONVOLUTION = {
    "attn_norm": (WIDTH,),
    "shortconv.conv": (WIDTH, 3),
    "shortconv.in_proj": (3 * WIDTH, WIDTH),
    "shortconv.out_proj": (WIDTH, WIDTH),
}
OTHER_STATES = {  # recurrent too, for the tests of going back
    "mamba2": (ARCHITECTURES["qwen3next"][0] | {"ssm.group_count": 1}, [_MAMBA] * LAYERS),
    "lfm2": (
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, KV_HEADS]},
        [
            _SHORT_CONVOLUTION | _NORM | _DENSE,
            _ATTENTION | _NORM | _DENSE | {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)},
        ],
    ),
}


def write_tiny(
    path, architecture="llama", *, kind="Q4_0", keys=None, edit=None, seed=0, template=CHAT_TEMPLATE
):
    """`keys` add to the metadata. `edit` may change the dict of float weights."""
    own_keys, layers = (ARCHITECTURES | OTHER_STATES).get(architecture, ARCHITECTURES["llama"])
    metadata = {
        "context_length": 512,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": LAYERS,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | own_keys
    metadata = {f"{architecture}.{key}": value for key, value in metadata.items()} | (keys or {})

    writer = gguf.GGUFWriter(path, architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    adders[list] = writer.add_array
    for key, value in metadata.items():
        adders[type(value)](key, value)
    _add_tokenizer(writer, template)
    weights = _random_weights(layers, np.random.default_rng(seed))
    if architecture == "lfm2":
        weights["token_embd_norm.weight"] = weights.pop("output_norm.weight")
    if edit:
        edit(weights)
    for name, values in weights.items():
        _add_tensor(writer, name, values, Kind[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, template):
    types = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"])
    writer.add_token_types([types.UNKNOWN, *[types.CONTROL] * 4, *[types.BYTE] * 256, types.NORMAL])
    writer.add_add_space_prefix(False)
    if template:
        writer.add_chat_template(template)


def _random_weights(layers, random):
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    weights = {}
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        if name.endswith("norm"):
            values += 1
        if name.endswith("ssm_a"):
            values = -abs(values) / 8
        weights[name if name.endswith(("bias", "ssm_a", "ssm_d")) else f"{name}.weight"] = values
    return weights


def _add_tensor(writer, name, values, kind):
    if values.ndim == 1 or values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] or "gate_inp" in name:
        kind = Kind.F32
    data = np.frombuffer(quantize(values.reshape(-1, values.shape[-1]), kind), np.uint8)
    writer.add_tensor(name, data.reshape(*values.shape[:-1], -1), raw_dtype=kind)
