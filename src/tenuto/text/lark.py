"""Writes grammars in llguidance's variant of Lark, and checks those that come from files."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import dropwhile
from typing import Any

from tenuto.core.settings import MAX_SCHEMA_OBJECTS

# Between two of JSON's tokens: enough to indent, and too little to go on for ever.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
SPACE = r"/[ \t\n]{1,34}/?"

_MAX_DEPTH = 32
_MAX_OBJECTS = 2 * MAX_SCHEMA_OBJECTS  # a dialect wraps a tool's schema in more
_LITERAL = re.compile(r'"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])*/', re.DOTALL)


class Lark:
    """Each method returns an expression, and keeps the rules that this needs."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (body, options), name in self._names.items()]
        return "\n".join([f"start: {start}", *rules])

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def marker(self, spelling: str) -> str:
        """An expression for `spelling` that uses the marker tokens in it, if there are any."""
        parts = [
            f"<[{self._markers[part]}]>" if part in self._markers else self.text(part)
            for part in split_markers(spelling, self._markers)
        ]
        return f"({' '.join(parts)})" if parts[1:] else "".join(parts)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._rule("%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}))

    def either(self, expressions: Iterable[str]) -> str:
        return self._rule(" | ".join(expressions))

    def up_to(self, end: str) -> str:
        """Any text up to and including the first `end`, whether spelled out or a marker token."""
        pattern = re.escape(end).replace("/", r"\/")
        spelled = self._rule(f"/(?s:.*){pattern}/", "[lazy]")
        parts = split_markers(end, self._markers)
        from_marker = "".join(dropwhile(lambda part: part not in self._markers, parts))
        if not from_marker:
            return spelled
        return self.either([spelled, f"/(?s:.*)/ {self.marker(from_marker)}"])

    def _rule(self, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"rule{len(self._names)}")


def repeated(rule: str, separator: str, parallel: bool) -> str:
    return f"{rule} ({separator} {rule})*" if parallel else rule


def optional_items(lark: Lark, items: Sequence[tuple[str, bool]], separator: str) -> str:
    """Expressions in their order, each with whether it is required, and `separator` between."""
    later = [f"({separator} {item}){'' if required else '?'}" for item, required in items]
    if not (separator and items):
        return " ".join(later)
    first_required = next((n for n, (_, required) in enumerate(items) if required), None)
    firsts = range(len(items) if first_required is None else first_required + 1)
    choices = lark.either(" ".join([items[n][0], *later[n + 1 :]]) for n in firsts)
    return choices + "?" * (first_required is None)


def split_markers(text: str, markers: Collection[str]) -> list[str]:
    """The markers in a text, and what is between them. Gemma's thinking tag is one plus a word."""
    present = sorted((marker for marker in markers if marker in text), key=len, reverse=True)
    return list(filter(None, re.split(f"({'|'.join(map(re.escape, present)) or '(?!)'})", text)))


def check_grammar(grammar: str) -> None:
    """Raises a `ValueError` unless each rule rests on a few earlier ones, or on a small schema.

    llguidance follows rules and `$ref`s by recursion, and a long chain of either overflows its
    stack. So a grammar from a file must look like those that `Lark` writes.
    """
    start, *rules = re.split(r"(?<!\\)\n", grammar)
    depths: dict[str, int] = {}
    for rule in (*rules, start):
        name, _, body = rule.partition(": ")
        objects: list[object] = []
        if body.startswith("%json "):
            json.loads(body.removeprefix("%json "), object_hook=objects.append)
            body = ""
        used = re.findall(r"%|[^\W\d]\w*", _LITERAL.sub("", body))
        depth = 1 + max((depths.get(other, _MAX_DEPTH) for other in used), default=0)
        if depth > _MAX_DEPTH or len(objects) > _MAX_OBJECTS:
            raise ValueError("the grammar is not one of ours")
        depths[name.removesuffix("[lazy]")] = depth
