"""The plan for a BERT checkpoint in the layout of sentence-transformers."""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

from gguf import GGMLQuantizationType, PoolingType, TokenType

from tenuto.core.errors import ModelFileError
from tenuto.store.convert.architectures import check_bert
from tenuto.store.convert.checkpoint import (
    FETCH_AGAIN,
    POOLING,
    SafetensorsCheckpoint,
    StoredTensor,
    reading,
)
from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes
from tenuto.store.convert.conversion import Conversion, general
from tenuto.store.convert.mixes import Mix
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
_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
_MODULES = {"Transformer", "Pooling", "Normalize"}


def make_bert_plan(checkpoint: SafetensorsCheckpoint, quantization: str | None) -> Conversion:
    config = CheckpointConfig(checkpoint.read_json("config.json"))
    check_bert(config.values, has_pooling=bool(checkpoint.read_json(POOLING)))
    sizes, stored = Sizes.of(config), checkpoint.tensors()
    positions, types = config.count("max_position_embeddings"), config.count("type_vocab_size", 2)
    options = CheckpointConfig(checkpoint.read_json("sentence_bert_config.json"))
    context = min(positions, options.count("max_seq_length", positions))
    settings = {
        "block_count": sizes.layers,
        "context_length": context,
        "embedding_length": sizes.hidden,
        "feed_forward_length": sizes.feed_forward,
        "attention.head_count": sizes.heads,
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
        "pooling_type": int(_pooling(checkpoint)),
    }
    mix = Mix(quantization or DEFAULT_QUANTIZATION, "bert", settings, _EMBEDDING.name)
    layers = (in_layer(_LAYER, "encoder.layer", layer) for layer in range(sizes.layers))
    others = chain([_NORM], chain.from_iterable(layers))
    tensors = [
        _table(stored, "position_embd", "position_embeddings", positions, context, sizes),
        _table(stored, "token_types", "token_type_embeddings", types, types, sizes),
        *plan_tensors([_EMBEDDING], stored, mix, sizes),
        *plan_tensors(others, stored, mix, sizes, needs_biases=True),
    ]
    vocabulary = _vocabulary(checkpoint, sizes.vocabulary) | {"token_type_count": types}
    metadata = (
        general(Conversion(mix, {}, tensors, []), {})
        | {f"bert.{key}": value for key, value in settings.items()}
        | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    )
    return Conversion(mix, metadata, tensors, checkpoint.shards)


def _table(
    stored: Mapping[str, StoredTensor], name: str, source: str, rows: int, kept: int, sizes: Sizes
) -> Tensor:
    """The first rows of a table that the graph adds as it is, and so needs in float32."""
    table = take(stored, f"embeddings.{source}.weight", (rows, sizes.hidden))
    selection = Selection(
        source, table, Weight(name, source, "", lambda rows, _: rows[:kept]), sizes
    )
    return Tensor(f"{name}.weight", (kept, sizes.hidden), GGMLQuantizationType.F32, selection)


def _pooling(checkpoint: SafetensorsCheckpoint) -> PoolingType:
    with reading(checkpoint.folder / "modules.json"):
        modules = json.loads(checkpoint.read_bytes("modules.json") or "[]")
        others = {module["type"].rpartition(".")[2] for module in modules} - _MODULES
    if others:
        raise unsupported_variant("BertModel", f"a {min(others):.40} module")
    options = checkpoint.read_json(POOLING)
    chosen = [key for key, on in options.items() if on and key.startswith("pooling_mode_")]
    mode = str(options.get("pooling_mode") or " and ".join(chosen).replace("pooling_mode_", ""))
    if mode not in _POOLINGS:
        raise unsupported_variant("BertModel", f"the pooling {mode!r:.60}")
    return _POOLINGS[mode]


def _vocabulary(checkpoint: SafetensorsCheckpoint, size: int) -> Metadata:
    tokenizer = checkpoint.read_json("tokenizer.json")
    if not tokenizer:
        raise ModelFileError(f"{checkpoint.folder} has no tokenizer.json. {FETCH_AGAIN}")
    with reading(checkpoint.folder / "tokenizer.json"):
        model, normalizer = tokenizer["model"], tokenizer["normalizer"] or {}
        if model.get("continuing_subword_prefix") != "##" or "lowercase" not in normalizer:
            raise unsupported_variant("BertModel", "a tokenizer other than BERT's WordPiece")
        return _word_pieces(tokenizer, size)


def _word_pieces(tokenizer: Mapping[str, Any], size: int) -> Metadata:
    """A GGUF marks the pieces that start a word, where the checkpoint marks those that do not."""
    ids, normalizer = tokenizer["model"]["vocab"], tokenizer["normalizer"]
    tokens, kinds = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED] * size
    if any(type(i) is not int or i < 0 for i in ids.values()):
        raise ValueError("a token has no id")
    for text, i in ids.items():
        tokens[i] = text[2:] if text[:2] == "##" and text[2:] else f"\u2581{text}"
        kinds[i] = TokenType.NORMAL
    for added in tokenizer.get("added_tokens", ()):
        if not added["special"]:
            raise unsupported_variant("BertModel", "words added to its tokenizer")
        tokens[added["id"]], kinds[added["id"]] = added["content"], TokenType.CONTROL
    lowercase, strip = bool(normalizer["lowercase"]), normalizer.get("strip_accents")
    return {
        "model": "bert",
        "pre": "default",
        "tokens": [token.encode() for token in tokens],
        "token_type": [int(kind) for kind in kinds],
        "bos_token_id": ids["[CLS]"],
        "seperator_token_id": ids["[SEP]"],  # llama.cpp's spelling
        "unknown_token_id": ids[tokenizer["model"]["unk_token"]],
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip is None else bool(strip),
    }
