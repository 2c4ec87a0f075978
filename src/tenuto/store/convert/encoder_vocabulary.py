"""The tokenizers of embedding models and rerankers: BERT's WordPiece, and XLM-RoBERTa's Unigram."""

import base64
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from tenuto.core.errors import ModelFileError
from tenuto.store.convert.checkpoint import FETCH_AGAIN, SafetensorsCheckpoint, reading
from tenuto.store.convert.config import Metadata
from tenuto.store.convert.splitting import flatten
from tenuto.store.convert.weights import unsupported_variant


def read_encoder_vocabulary(checkpoint: SafetensorsCheckpoint, size: int) -> Metadata:
    tokenizer = checkpoint.read_json("tokenizer.json")
    if not tokenizer:
        raise ModelFileError(f"{checkpoint.folder} has no tokenizer.json. {FETCH_AGAIN}")
    with reading(checkpoint.folder / "tokenizer.json"):
        model, normalizer = tokenizer["model"], tokenizer["normalizer"] or {}
        if not all(added["special"] for added in tokenizer.get("added_tokens", ())):
            raise unsupported_variant("an encoder", "words added to its tokenizer")
        if model.get("continuing_subword_prefix") == "##" and "lowercase" in normalizer:
            return _word_pieces(tokenizer, size)
        steps = {step["type"]: step for step in flatten(normalizer, "normalizers")}
        if "unk_id" in model and "Precompiled" in steps:
            return _unigrams(tokenizer, steps["Precompiled"]["precompiled_charsmap"], size)
    raise unsupported_variant("an encoder", "a tokenizer other than BERT's or XLM-RoBERTa's")


def _word_pieces(tokenizer: Mapping[str, Any], size: int) -> Metadata:
    """A GGUF marks the pieces that start a word, where the checkpoint marks those that do not."""
    ids, normalizer = tokenizer["model"]["vocab"], tokenizer["normalizer"]
    if any(type(i) is not int or i < 0 for i in ids.values()):
        raise ValueError("a token has no id")
    pieces = {i: t[2:] if t[:2] == "##" and t[2:] else f"\u2581{t}" for t, i in ids.items()}
    lowercase, strip = bool(normalizer["lowercase"]), normalizer.get("strip_accents")
    return _listed(pieces, tokenizer, size) | {
        "model": "bert",
        "bos_token_id": ids["[CLS]"],
        "seperator_token_id": ids["[SEP]"],  # llama.cpp's spelling
        "unknown_token_id": ids[tokenizer["model"]["unk_token"]],
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip is None else bool(strip),
    }


def _unigrams(tokenizer: Mapping[str, Any], charsmap: str, size: int) -> Metadata:
    texts, scores = map(list, zip(*tokenizer["model"]["vocab"], strict=True))
    return _listed(dict(enumerate(texts)), tokenizer, size) | {
        "model": "t5",
        "scores": [*map(float, scores), *[0.0] * (size - len(scores))],
        "precompiled_charsmap": bytearray(base64.b64decode(charsmap)),
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "add_bos_token": True,
        "add_eos_token": True,
        "bos_token_id": texts.index("<s>"),
        "eos_token_id": texts.index("</s>"),
        "seperator_token_id": texts.index("</s>"),
        "padding_token_id": texts.index("<pad>"),
        "unknown_token_id": int(tokenizer["model"]["unk_id"]),
    }


def _listed(pieces: Mapping[int, str], tokenizer: Mapping[str, Any], size: int) -> Metadata:
    tokens, kinds = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED] * size
    for i, text in pieces.items():
        tokens[i], kinds[i] = text, TokenType.NORMAL
    for added in tokenizer.get("added_tokens", ()):
        tokens[added["id"]], kinds[added["id"]] = added["content"], TokenType.CONTROL
    return {
        "pre": "default",
        "tokens": [token.encode() for token in tokens],
        "token_type": [int(kind) for kind in kinds],
    }
