"""A checkpoint's tokenizer as GGUF metadata: tokens, special tokens and chat templates."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from tenuto.core.errors import ModelFileError
from tenuto.core.files import MALFORMED
from tenuto.store.convert.checkpoint import FETCH_AGAIN, SafetensorsCheckpoint
from tenuto.store.convert.config import Metadata, text_config
from tenuto.store.convert.splitting import flatten, splitting_name, unknown_tokenizer

Json: TypeAlias = Mapping[str, Any]

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>")  # special, whatever it says
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_ADDED_SCORE, _UNUSED_SCORE = -1000.0, -10000.0


@dataclass(frozen=True, slots=True)
class _Token:
    text: str
    kind: TokenType = TokenType.NORMAL
    score: float = 0.0


def read_vocabulary(checkpoint: SafetensorsCheckpoint, size: int, known: Metadata) -> Metadata:
    """The `tokenizer.*` keys, for an embedding of `size` rows. `known` are the architecture's."""
    try:
        return _read(checkpoint, size, known)
    except (*MALFORMED, RuntimeError) as error:
        raise ModelFileError(
            f"The tokenizer's files in {checkpoint.folder} are damaged. {FETCH_AGAIN}"
        ) from error


def _read(checkpoint: SafetensorsCheckpoint, size: int, facts: Metadata) -> Metadata:
    tokenizer = checkpoint.read_json("tokenizer.json")
    options = checkpoint.read_json("tokenizer_config.json")
    known, values = _base_tokens(checkpoint, tokenizer, facts.get("model"))
    if max(known) >= size:
        raise ModelFileError(
            f"The tokenizer has {max(known) + 1} tokens, and the model only {size}. "
            "Use the tokenizer's files that belong to this model."
        )
    known |= _added_tokens(checkpoint, tokenizer, options)
    tokens = [
        known.get(i) or _Token(f"[PAD{i}]", TokenType.UNUSED, _UNUSED_SCORE) for i in range(size)
    ]
    values["tokens"] = [token.text.encode() for token in tokens]
    values["token_type"] = [int(token.kind) for token in tokens]
    if values["model"] == "llama":
        values["scores"] = [token.score for token in tokens]
    values |= _special_ids(checkpoint, options, tokens)
    values = facts | values | _switches(tokenizer, options)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return metadata | _chat_templates(checkpoint, options)


def _base_tokens(
    checkpoint: SafetensorsCheckpoint, tokenizer: Json, kind: str | None
) -> tuple[dict[int, _Token], Metadata]:
    model = tokenizer.get("model", {})
    if model.get("type") == "BPE" and not model.get("byte_fallback"):
        tokens = {int(i): _Token(text) for text, i in model["vocab"].items()}
        merges = [" ".join(pair).encode() for pair in _merges(model)]
        return tokens, {"model": "gpt2", "pre": splitting_name(tokenizer), "merges": merges}
    if kind == "gemma4":  # SentencePiece's tokens, but merged by rank
        merges = [" ".join(pair).encode() for pair in _merges(model)]
        return _ranked_tokens(model), {"model": kind, "merges": merges}
    if proto := checkpoint.read_bytes("tokenizer.model"):
        return dict(enumerate(_sentencepiece_tokens(proto))), {"model": "llama", "pre": "default"}
    if model.get("type") == "BPE":
        return _ranked_tokens(model), {"model": "llama", "pre": "default"}
    if tokenizer:
        raise unknown_tokenizer()
    raise ModelFileError(
        f"{checkpoint.folder} has neither tokenizer.json nor tokenizer.model. "
        "Copy them from the model that this one was trained from."
    )


def _merges(model: Json) -> list[list[str]]:
    if not model["merges"]:
        raise ValueError("libllama needs at least one merge")
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _sentencepiece_tokens(proto: bytes) -> Iterator[_Token]:
    pieces = SentencePieceProcessor()
    pieces.LoadFromSerializedProto(proto)
    tests = {
        TokenType.UNKNOWN: pieces.IsUnknown,
        TokenType.CONTROL: pieces.IsControl,
        TokenType.UNUSED: pieces.IsUnused,
        TokenType.BYTE: pieces.IsByte,
    }
    for i in range(pieces.GetPieceSize()):
        kind = next((kind for kind, test in tests.items() if test(i)), TokenType.NORMAL)
        yield _Token(pieces.IdToPiece(i), kind, pieces.GetScore(i))


def _ranked_tokens(model: Json) -> dict[int, _Token]:
    """A SentencePiece vocabulary saved as merges: the earlier its merge, the better a token."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(_merges(model)):
        ranks.setdefault("".join(pair), rank)
    last = len(model["merges"])
    return {
        int(i): _Token(
            text,
            TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL,
            -float(ranks.get(text, last)),
        )
        for text, i in model["vocab"].items()
    }


def _added_tokens(
    checkpoint: SafetensorsCheckpoint, tokenizer: Json, options: Json
) -> dict[int, _Token]:
    """The added tokens by id. Three files may list them, and the newer formats win."""
    oldest = checkpoint.read_json("added_tokens.json")
    entries: dict[int, Json] = {int(i): {"content": text} for text, i in oldest.items()}
    entries |= {int(entry["id"]): entry for entry in tokenizer.get("added_tokens", ())}
    entries |= {int(i): entry for i, entry in options.get("added_tokens_decoder", {}).items()}
    return {i: _added_token(entry) for i, entry in entries.items()}


def _added_token(entry: Json) -> _Token:
    text = entry["content"]
    if entry.get("special") or _MARKER.fullmatch(text):
        return _Token(text, TokenType.CONTROL, _ADDED_SCORE)
    return _Token(text.replace("\u2581", " "), TokenType.USER_DEFINED, _ADDED_SCORE)


def _special_ids(
    checkpoint: SafetensorsCheckpoint, options: Json, tokens: list[_Token]
) -> Metadata:
    config = text_config(checkpoint.read_json("config.json"))
    generation = checkpoint.read_json("generation_config.json")
    by_text = {token.text: i for i, token in enumerate(tokens)}

    def listed(source: Json, role: str) -> list[int]:
        value = source.get(f"{role}_token_id")
        ids = value if isinstance(value, list) else [value]
        return [i for i in ids if type(i) is int and 0 <= i < len(tokens)]

    ids = {}
    for role, name in _ROLES.items():
        entry = options.get(f"{role}_token")
        text = entry["content"] if isinstance(entry, dict) else entry
        if found := [by_text[text]] if text in by_text else listed(config, role):
            ids[name] = found[0]
    # A GGUF has room for two more tokens that end an answer. Lists put the chat's own last.
    ends = reversed(listed(generation, "eos") or listed(config, "eos"))
    ids |= zip(("eot", "eom"), (i for i in ends if i != ids.get("eos")), strict=False)
    return {f"{name}_token_id": i for name, i in ids.items()}


def _switches(tokenizer: Json, options: Json) -> Metadata:
    switches = {
        "add_bos_token": options.get("add_bos_token"),
        "add_eos_token": options.get("add_eos_token"),
        "add_space_prefix": options.get("add_prefix_space"),
        "clean_spaces": options.get("clean_up_tokenization_spaces"),
    }
    # Where the options and the tokenizer's own last steps disagree, the steps are what runs.
    steps = {step["type"]: step for step in flatten(tokenizer.get("post_processor"), "processors")}
    template = steps.get("TemplateProcessing")
    for key, end in ("add_bos_token", 0), ("add_eos_token", -1):
        if template and "SpecialToken" in template["single"][end]:
            switches[key] = True
        elif "ByteLevel" in steps:
            switches[key] = False
    if any(step["type"] == "NFC" for step in flatten(tokenizer.get("normalizer"), "normalizers")):
        switches["normalizer.nfc"] = True
    return {key: value for key, value in switches.items() if isinstance(value, bool)}


def _chat_templates(checkpoint: SafetensorsCheckpoint, options: Json) -> Metadata:
    found = (
        checkpoint.read_text("chat_template.jinja")
        or checkpoint.read_json("chat_template.json").get("chat_template")
        or options.get("chat_template")
        or []
    )
    entries = [{"name": "default", "template": found}] if isinstance(found, str) else found
    named = {re.sub(r"\W", "_", e["name"], flags=re.ASCII): e["template"].encode() for e in entries}
    default = named.pop("default", None)
    metadata: Metadata = {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    if named:
        metadata["tokenizer.chat_templates"] = list(named)
    if default:
        metadata["tokenizer.chat_template"] = default
    return metadata
