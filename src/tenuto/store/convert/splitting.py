"""Identifies a byte-level tokenizer's pre-tokenizer: how it splits text before it merges.

libllama has these rules built in and selects one by name. A wrong name would give fluent but
worse answers, so a rule that we do not recognise is an error.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tenuto.core.errors import UnsupportedModelError

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _plain_words(number: str, letters: str = r"\p{L}") -> str:
    word = f"[{letters}]" if letters.count("{") > 1 else letters
    return rf"{_SUFFIX}|{_LEAD}{word}+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_NAMES: dict[tuple[str, ...], str] = {
    ("gpt-2",): "gpt-2",
    (_DIGIT, "gpt-2"): "smollm",
    (_plain_words(_DIGIT),): "qwen2",
    (_plain_words(_DIGIT, r"\p{L}\p{M}"),): "qwen35",
    (_plain_words(_DIGITS),): "dbrx",
    (_cased_words(_DIGIT, ""),): "tekken",
    (_cased_words(_DIGITS, f"{_SUFFIX}?"),): "gpt-4o",
}


def splitting_name(tokenizer: Mapping[str, Any]) -> str:
    """The value of `tokenizer.ggml.pre` for a tokenizer.json."""
    steps = list(flatten(tokenizer.get("pre_tokenizer"), "pretokenizers"))
    normalizers = {step["type"] for step in flatten(tokenizer.get("normalizer"), "normalizers")}
    name = _NAMES.get(tuple(filter(None, map(_pattern, steps))))
    if not name or steps[-1]["type"] != "ByteLevel" or normalizers - {"NFC"}:
        raise unknown_tokenizer()
    model = tokenizer["model"]
    if name == "dbrx" and model.get("ignore_merges"):
        return "llama-bpe"
    # Granite's file omits the step that isolates digits, but its vocabulary was learned with it.
    if name == "gpt-2" and not any(_is_long_number(token) for token in model["vocab"]):
        return "refact"
    return name


def flatten(step: Mapping[str, Any] | None, children: str) -> Iterator[Mapping[str, Any]]:
    """The steps of one stage of a tokenizer.json, which may be absent, single or a sequence."""
    if step and step["type"] == "Sequence":
        for child in step[children]:
            yield from flatten(child, children)
    elif step:
        yield step


def unknown_tokenizer() -> UnsupportedModelError:
    return UnsupportedModelError(
        "This checkpoint's tokenizer is of a kind that Tenuto cannot convert. "
        "Use a GGUF build of the model."
    )


def _pattern(step: Mapping[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return "gpt-2" if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return _DIGIT
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior}:
            if behavior == "Isolated" or (behavior == "Removed" and step["invert"]):
                return pattern
    raise unknown_tokenizer()


def _is_long_number(token: str) -> bool:
    return len(token) > 1 and token.isascii() and token.isdigit()
