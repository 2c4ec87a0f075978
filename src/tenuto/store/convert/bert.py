"""The plan for an embedding model or a reranker: BERT, XLM-RoBERTa or Nomic BERT."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from gguf import GGMLQuantizationType as Type
from gguf import PoolingType

from tenuto.store.convert.architectures import check_bert, scores_pairs
from tenuto.store.convert.checkpoint import POOLING, SafetensorsCheckpoint, StoredTensor, reading
from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes
from tenuto.store.convert.conversion import Conversion, general
from tenuto.store.convert.encoder_vocabulary import read_encoder_vocabulary
from tenuto.store.convert.mixes import Mix
from tenuto.store.convert.rope import rope_section
from tenuto.store.convert.selection import Selection, Tensor, in_layer, plan_tensors, take
from tenuto.store.convert.weights import Weight, unsupported_variant

DEFAULT_QUANTIZATION = "F16"  # these models are small, and stored vectors outlive them

_EMBEDDING = Weight("token_embd", "embeddings.word_embeddings", "vocabulary hidden")
_NORM = Weight("token_embd_norm", "embeddings.LayerNorm", "hidden")
_LAYER = (
    Weight("attn_q", "attention.self.query", "hidden hidden"),
    Weight("attn_k", "attention.self.key", "hidden hidden"),
    Weight("attn_v", "attention.self.value", "hidden hidden"),
    Weight("attn_output", "attention.output.dense", "hidden hidden"),
    Weight("attn_output_norm", "attention.output.LayerNorm", "hidden"),
    Weight("ffn_up", "intermediate.dense", "feed_forward hidden"),
    Weight("ffn_down", "output.dense", "hidden feed_forward"),
    Weight("layer_output_norm", "output.LayerNorm", "hidden"),
)
_HEAD = (
    Weight("cls", "pooler.dense", "hidden hidden"),
    Weight("cls.output", "classifier", "1 hidden"),
)
_ROBERTA_HEAD = (
    Weight("cls", "classifier.dense", "hidden hidden"),
    Weight("cls.output", "classifier.out_proj", "1 hidden"),
)
_NOMIC_NORM = Weight("token_embd_norm", "emb_ln", "hidden")
_NOMIC_LAYER = (
    Weight("attn_qkv", "attn.Wqkv", "3*hidden hidden"),
    Weight("attn_output", "attn.out_proj", "hidden hidden"),
    Weight("attn_output_norm", "norm1", "hidden"),
    Weight("ffn_up", "mlp.fc11", "feed_forward hidden"),
    Weight("ffn_gate", "mlp.fc12", "feed_forward hidden"),
    Weight("ffn_down", "mlp.fc2", "hidden feed_forward"),
    Weight("layer_output_norm", "norm2", "hidden"),
)
_NOMIC_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "max_trained_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}
_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
_MODULES = {"Transformer", "Pooling", "Normalize"}


def make_bert_plan(checkpoint: SafetensorsCheckpoint, quantization: str | None) -> Conversion:
    values = checkpoint.read_json("config.json")
    check_bert(values, has_pooling=bool(checkpoint.read_json(POOLING)))
    name, config = values["architectures"][0], _with_usual_keys(values)
    is_nomic, is_roberta = name.startswith("Nomic"), name.startswith("XLM")
    stored = {re.sub(r"^(ro)?berta?\.", "", key): one for key, one in checkpoint.tensors().items()}
    sizes, types = Sizes.of(config), config.count("type_vocab_size", 2)
    positions = config.count("max_position_embeddings")
    unused = config.count("pad_token_id", 1) + 1 if is_roberta else 0  # positions, at the start
    options = CheckpointConfig(checkpoint.read_json("sentence_bert_config.json"))
    context = min(positions - unused, options.count("max_seq_length", positions))
    architecture, ranks = "nomic-bert" if is_nomic else "bert", scores_pairs(values)
    settings: Metadata = {
        "block_count": sizes.layers,
        "context_length": context,
        "embedding_length": sizes.hidden,
        "feed_forward_length": sizes.feed_forward,
        "attention.head_count": sizes.heads,
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
        "pooling_type": int(PoolingType.RANK if ranks else _pooling(checkpoint)),
    }
    mix = Mix(quantization or DEFAULT_QUANTIZATION, architecture, settings, _EMBEDDING.name)
    tensors = [
        _table(stored, "token_types", "token_type_embeddings", types, slice(types), sizes),
        *plan_tensors([_EMBEDDING], stored, mix, sizes),
    ]
    if is_nomic:
        settings["rope.freq_base"] = config.number("rope_theta", 1000)
        layers = (in_layer(_NOMIC_LAYER, "encoder.layers", n) for n in range(sizes.layers))
        tensors += plan_tensors(chain([_NOMIC_NORM], *layers), stored, mix, sizes)
    else:
        kept = slice(unused, unused + context)
        tensors.insert(
            0, _table(stored, "position_embd", "position_embeddings", positions, kept, sizes)
        )
        layers = (in_layer(_LAYER, "encoder.layer", layer) for layer in range(sizes.layers))
        tensors += plan_tensors(chain([_NORM], *layers), stored, mix, sizes, needs_biases=True)
    if ranks:
        settings["classifier.raw_scores"] = _scores_are_raw(checkpoint, values)
        head = _ROBERTA_HEAD if is_roberta else _HEAD
        tensors += plan_tensors(head, stored, replace(mix, name="F32"), sizes, needs_biases=True)
    vocabulary = read_encoder_vocabulary(checkpoint, sizes.vocabulary) | {"token_type_count": types}
    metadata = (
        general(Conversion(mix, {}, tensors, []), {})
        | {f"{architecture}.{key}": value for key, value in settings.items()}
        | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    )
    return Conversion(mix, metadata, tensors, checkpoint.shards)


def _with_usual_keys(values: Mapping[str, Any]) -> CheckpointConfig:
    """Nomic's have GPT-2's names. Its context is that of its training, since llama.cpp cannot
    stretch its RoPE as it does."""
    renamed = {usual: values[own] for own, usual in _NOMIC_KEYS.items() if values.get(own)}
    return CheckpointConfig({**rope_section(values), **values, **renamed})


def _table(
    stored: Mapping[str, StoredTensor], name: str, source: str, rows: int, kept: slice, sizes: Sizes
) -> Tensor:
    """Some rows of a table that the graph adds as it is, and so needs in float32."""
    table = take(stored, f"embeddings.{source}.weight", (rows, sizes.hidden))
    weight = Weight(name, source, "", lambda rows, _: rows[kept])
    shape = (len(range(rows)[kept]), sizes.hidden)
    return Tensor(f"{name}.weight", shape, Type.F32, Selection(source, table, weight, sizes))


def _pooling(checkpoint: SafetensorsCheckpoint) -> PoolingType:
    with reading(checkpoint.folder / "modules.json"):
        modules = json.loads(checkpoint.read_bytes("modules.json") or "[]")
        others = {module["type"].rpartition(".")[2] for module in modules} - _MODULES
    if others:
        raise unsupported_variant("an embedding model", f"a {min(others):.40} module")
    options = checkpoint.read_json(POOLING)
    chosen = [key for key, on in options.items() if on and key.startswith("pooling_mode_")]
    mode = str(options.get("pooling_mode") or " and ".join(chosen).replace("pooling_mode_", ""))
    if mode not in _POOLINGS:
        raise unsupported_variant("an embedding model", f"the pooling {mode!r:.60}")
    return _POOLINGS[mode]


def _scores_are_raw(checkpoint: SafetensorsCheckpoint, config: Mapping[str, Any]) -> bool:
    """sentence-transformers applies a sigmoid, unless one of three places says otherwise."""
    newest = checkpoint.read_json("config_sentence_transformers.json").get("activation_fn")
    named = newest or config.get("sentence_transformers")
    return "Identity" in str(named or config.get("sbert_ce_default_activation_function"))
