"""Writes grammars in llguidance's variant of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

# Between two of JSON's tokens: enough to indent, and too little to go on for ever.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
SPACE = r"/[ \t\n]{1,34}/?"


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
        """With the token that it starts with, if the vocabulary has one."""
        if not (marker := leading_marker(spelling, self._markers)):
            return self.text(spelling)
        token, rest = f"<[{self._markers[marker]}]>", spelling.removeprefix(marker)
        return f"({token} {self.text(rest)})" if rest else token

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._rule("%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}))

    def either(self, expressions: Iterable[str]) -> str:
        return self._rule(" | ".join(expressions))

    def up_to(self, end: str) -> str:
        """Any text, with the first `end`, be that spelled out or a marker."""
        pattern = re.escape(end).replace("/", r"\/")
        spelled = self._rule(f"/(?s:.*){pattern}/", "[lazy]")
        if end not in self._markers:
            return spelled
        return self.either([spelled, f"/(?s:.*)/ {self.marker(end)}"])

    def _rule(self, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"rule{len(self._names)}")


def leading_marker(text: str, markers: Mapping[str, int]) -> str:
    """The longest that `text` starts with, if any. Gemma's thinking opens with one and a word."""
    return next((text[:end] for end in range(len(text), 0, -1) if text[:end] in markers), "")
