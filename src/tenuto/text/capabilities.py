"""What a chat template was written for, judged by its source alone."""

import re

from tenuto.text.dialects import DIALECTS, Dialect

_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<ifm|think>", "</ifm|think>"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
)


def capabilities(template_source: str | None) -> tuple[str, ...]:
    """Which of "tools" and "thinking" the template has, in a form that Tenuto reads."""
    source = template_source or ""
    found = {"tools": native_dialect(source), "thinking": thinking_tags(source)}
    return tuple(name for name, present in found.items() if present)


def native_dialect(source: str) -> Dialect | None:
    if not re.search(r"\btools\b", source):
        return None
    unescaped = source.replace('\\"', '"')
    return next((d for d in DIALECTS.values() if all(clue in unescaped for clue in d.clues)), None)


def thinking_tags(source: str) -> tuple[str, str] | None:
    return next((tags for tags in _THINKING_TAGS if any(tag in source for tag in tags)), None)
