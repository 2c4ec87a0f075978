"""Small checkpoints with random weights, laid out as the hub's are."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGES = ["h e", "l l", "he ll", "hell o", "Ġ w", "1 2"]
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "use_regex": True,
    "trim_offsets": True,
}

_UNCHANGED = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
_CONFIG = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}
_GRANITE = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_FAMILY_CONFIG = {
    "Qwen3": {"head_dim": 32},
    "Phi3": {"original_max_position_embeddings": 512},
    "Granite": _GRANITE,
    "GraniteMoe": _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


@dataclass
class Checkpoint:
    folder: Path
    config: dict
    weights: dict  # float32, and exactly what the files hold

    def edit(self, name, **changes):
        """Sets keys in one of the JSON files."""
        path = self.folder / name
        path.write_text(
            json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes)
        )


def write_checkpoint(folder, family="Llama", *, dtype="BF16", shards=1, seed=0, **changes):
    """A whole checkpoint of `{family}ForCausalLM`, with `changes` to its config.json."""
    config = {"architectures": [f"{family}ForCausalLM"]} | _CONFIG
    config |= _FAMILY_CONFIG.get(family, {}) | changes
    random = np.random.default_rng(seed)
    weights = {
        name: random_values(random, name, shape) for name, shape in _shapes(family, config).items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = Checkpoint(folder, config, weights)
    checkpoint.edit("config.json", **config)
    write_tokenizer(checkpoint)
    if shards == 1:
        write_safetensors(folder / "model.safetensors", weights, dtype)
        return checkpoint
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        write_safetensors(
            folder / file, {k: v for k, v in weights.items() if places[k] == file}, dtype
        )
    checkpoint.edit("model.safetensors.index.json", weight_map=places)
    return checkpoint


def write_safetensors(path, weights, dtype="BF16"):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in weights.items():
        if dtype == "BF16":
            raw = (values.view("<u4") >> 16).astype("<u2").tobytes()
        else:
            raw = values.astype({"F32": "<f4", "F16": "<f2", "I8": "i1"}[dtype]).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += raw
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def random_values(random, name, shape):
    """Random values that BF16 and F16 both hold exactly."""
    values = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
    if re.search(r"norm(_\d)?\.weight$|scal(e|ar)$", name):
        values += 1
    values[abs(values) < 2**-14] = 0
    return (values.view("<u4") & 0xFFFF0000).view("<f4")


def _shapes(family, config):
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    layer = _attention_shapes(family, config) | _feed_forward_shapes(family, config)
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return shapes


def _attention_shapes(family, config):
    hidden = config["hidden_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    rows = {"qkv": q + 2 * kv} if family == "Phi3" else {"q": q, "k": kv, "v": kv}
    shapes = {f"self_attn.{name}_proj.weight": (count, hidden) for name, count in rows.items()}
    if family == "Qwen2" or config.get("attention_bias"):
        shapes |= {f"self_attn.{name}_proj.bias": (count,) for name, count in rows.items()}
    if family == "Qwen3":
        shapes |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    return shapes | {"self_attn.o_proj.weight": (hidden, q), "input_layernorm.weight": (hidden,)}


def _feed_forward_shapes(family, config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {"post_attention_layernorm.weight": (hidden,)}
    if experts := config.get("num_local_experts"):
        return shapes | {
            "block_sparse_moe.router.layer.weight": (experts, hidden),
            "block_sparse_moe.input_linear.weight": (experts, 2 * inner, hidden),
            "block_sparse_moe.output_linear.weight": (experts, hidden, inner),
        }
    rows = {"gate_up": 2 * inner} if family == "Phi3" else {"gate": inner, "up": inner}
    shapes |= {f"mlp.{name}_proj.weight": (count, hidden) for name, count in rows.items()}
    return shapes | {"mlp.down_proj.weight": (hidden, inner)}


def write_tokenizer(checkpoint):
    """Byte-level BPE. Ids 0 to 255 are the bytes, then come `MERGES` and `SPECIAL_TOKENS`."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    tokens = [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]
    tokens += [merge.replace(" ", "") for merge in MERGES]
    checkpoint.edit(
        "tokenizer.json",
        model={"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": MERGES},
        pre_tokenizer=BYTE_LEVEL,
        decoder=BYTE_LEVEL,
        added_tokens=[
            {"id": i, "content": text, "special": True} | _UNCHANGED
            for i, text in enumerate(SPECIAL_TOKENS, len(tokens))
        ],
    )
    checkpoint.edit(
        "tokenizer_config.json",
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


WORD_PIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "hello", "world", "[", "]", "!", "京", "ᄒ", "##ᅡ", "##ᆫ"),
    *(prefix + letter for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz"),
]


def write_bert(folder, pooling="mean_tokens", seed=0):
    """A sentence-transformers checkpoint, whose texts have at most 48 tokens."""
    sizes = {"vocab_size": len(WORD_PIECES), "max_position_embeddings": 64, "type_vocab_size": 2}
    config = _CONFIG | sizes | {"architectures": ["BertModel"], "num_key_value_heads": 4}
    random = np.random.default_rng(seed)
    weights = {
        name: random_values(random, name, shape) for name, shape in _bert_shapes(config).items()
    }
    weights |= {name: values + 1 for name, values in weights.items() if "Norm.weight" in name}
    (folder / "1_Pooling").mkdir(parents=True)
    write_safetensors(folder / "model.safetensors", weights, "F32")
    checkpoint = Checkpoint(folder, config, weights)
    checkpoint.edit("config.json", **config)
    checkpoint.edit("1_Pooling/config.json", **{f"pooling_mode_{pooling}": True})
    checkpoint.edit("sentence_bert_config.json", max_seq_length=48)
    write_word_pieces(checkpoint)
    return checkpoint


def write_word_pieces(checkpoint):
    checkpoint.edit(
        "tokenizer.json",
        model={
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "vocab": {text: i for i, text in enumerate(WORD_PIECES)},
        },
        normalizer={"type": "BertNormalizer", "lowercase": True},
        added_tokens=[{"id": i, "content": WORD_PIECES[i], "special": True} for i in range(4)],
    )


def _bert_shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    layer = {f"attention.self.{name}": (hidden, hidden) for name in ("query", "key", "value")} | {
        "attention.output.dense": (hidden, hidden),
        "attention.output.LayerNorm": (hidden,),
        "intermediate.dense": (inner, hidden),
        "output.dense": (hidden, inner),
        "output.LayerNorm": (hidden,),
    }
    biased = {"embeddings.LayerNorm": (hidden,)}
    for i in range(config["num_hidden_layers"]):
        biased |= {f"encoder.layer.{i}.{name}": shape for name, shape in layer.items()}
    tables = {"word": "vocab_size", "position": "max_position_embeddings"}
    tables["token_type"] = "type_vocab_size"
    return (
        {
            f"embeddings.{name}_embeddings.weight": (config[key], hidden)
            for name, key in tables.items()
        }
        | {f"{name}.weight": shape for name, shape in biased.items()}
        | {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    )
