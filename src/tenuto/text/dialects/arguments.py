"""Arguments that are written one by one, each with its key, and not as a JSON object:

<arg_key>city</arg_key><arg_value>Oslo</arg_value>      city="Oslo", days=3
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tenuto.text.dialects.dialect import after, write_json
from tenuto.text.dialects.literals import quoted_rule, read_literal, write_quoted
from tenuto.text.dialects.pattern import KEY, TYPE, expression, filled, regex
from tenuto.text.lark import Lark, optional_items

_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)
_JSON_TYPES = {dict: "object", list: "array", bool: "boolean", type(None): "null"}


@dataclass(frozen=True)
class Arguments:
    """The first four are patterns. Those that open have the key in them."""

    string_open: str
    string_close: str
    other_open: str  # for every value but a string
    other_close: str
    separator: str = ""
    escapes: bool = False  # a string is a literal of Python's, and not the text as it is
    is_sorted: bool = False
    has_cdata: bool = False  # a string may be wrapped, as in XML

    @property
    def _quote(self) -> str:
        """The marker around strings inside a value, if they are not JSON's."""
        return self.string_close if self.string_close[1:] and not self.other_close else ""

    def read(
        self, text: str, at: int, schema: Mapping[str, Any], ending: str
    ) -> tuple[dict[str, Any], int]:
        """Those that come next, up to the regular expression `ending`, and where they end."""
        arguments, ends = dict[str, Any](), re.compile(rf"\s*{ending}")
        opening = f"(?:{_opening(self.string_open)}|{_opening(self.other_open)})"
        following = rf"(?={ends.pattern}|\s*{regex(self.separator)}{opening})"
        while not ends.match(text, at):
            at = after(regex(self.separator), text, at) if arguments else at
            key, value, at = self._read_one(text, at, _properties(schema), following)
            arguments[key] = value
        return arguments, at

    def _read_one(
        self, text: str, at: int, properties: Mapping[str, Any], following: str
    ) -> tuple[str, Any, int]:
        string = None if self.escapes else re.compile(_opening(self.string_open)).match(text, at)
        other = re.compile(_opening(self.other_open)).match(text, at)
        if string and (not other or other[1] == string[1]):
            key, is_marked = string[1], self.string_open != self.other_open
            raw, at = _up_to(self.string_close, following, text, string.end())
            if self.has_cdata and (wrapped := _CDATA.fullmatch(raw)):
                return key, wrapped[1], at
            return key, raw if is_marked else _typed(raw, properties.get(key)), at
        if not other:
            raise ValueError("an argument is missing")
        if not self.other_close:
            return other[1], *self._read_literal(text, other.end(), following)
        raw, at = _up_to(self.other_close, following, text, other.end())
        return other[1], _typed(raw, None), at

    def _read_literal(self, text: str, at: int, following: str) -> tuple[Any, int]:
        """Some templates put quotes around a string, and leave those inside it as they are."""
        with suppress(ValueError):
            value, end = read_literal(text, at, self._quote)
            if re.compile(following).match(text, end):
                return value, end
        return _up_to(text[(start := after("['\"]", text, at)) - 1], following, text, start)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(self._write_one(*pair) for pair in arguments.items())

    def _write_one(self, key: str, value: Any) -> str:
        holes = {KEY: key, TYPE: _JSON_TYPES.get(type(value), "number")}
        if isinstance(value, str) and not self.escapes:
            return filled(self.string_open, holes) + value + self.string_close
        text = write_quoted(value, self._quote) if self._quote else write_json(value)
        return filled(self.other_open, holes) + text + self.other_close

    def rule(self, lark: Lark, schema: Mapping[str, Any]) -> str:
        pairs, required = list(_properties(schema).items()), schema.get("required")
        if self.is_sorted:
            pairs.sort(key=lambda pair: pair[0].lower())
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        items = [
            (
                self._rule_for(lark, key, shared | own),
                isinstance(required, list) and key in required,
            )
            for key, own in pairs
        ]
        return optional_items(lark, items, expression(lark, self.separator))

    def _rule_for(self, lark: Lark, key: str, schema: dict[str, Any]) -> str:
        other = expression(lark, self.other_open, key=key)
        if self._quote:
            definitions = schema.get("$defs") or schema.get("definitions") or {}
            return f"{other} {quoted_rule(lark, schema, self._quote, definitions)}"
        is_python, kinds = not self.other_close, _kinds(schema)
        choices = []
        if kinds != {"string"} or is_python:
            values = [lark.json(schema)]
            values += ['"True"', '"False"'] * ("boolean" in kinds) + ['"None"'] * ("null" in kinds)
            choices.append(f"{other} {lark.either(values)} {expression(lark, self.other_close)}")
        if "string" in kinds and not (is_python and self.string_close == '"'):
            choices.append(
                f"{expression(lark, self.string_open, key=key)} {self._string(lark, schema)}"
            )
        return lark.either(choices)

    def _string(self, lark: Lark, schema: Mapping[str, Any]) -> str:
        """The rest of one, after its opening."""
        close = self.string_close
        if isinstance(choices := schema.get("enum"), list) and choices:
            return lark.either(f"{lark.text(str(one))} {lark.marker(close)}" for one in choices)
        if not self.other_close:
            return rf"/([^{close}\\]|\\.)*{close}/"
        return lark.up_to(close.lstrip())


def _opening(pattern: str) -> str:
    """White space after it belongs to the value, but for the line break that the pattern has."""
    return rf"\s*{regex(pattern.strip())}" + r"\n?" * pattern.endswith("\n")


def _up_to(close: str, following: str, text: str, at: int) -> tuple[str, int]:
    """A value may hold its own closer, unless that is followed by what may follow a value."""
    pattern = r"\n?" * close.startswith("\n") + regex(close.strip()) + following
    if not (found := re.compile(pattern).search(text, at)):
        raise ValueError("a value has no end")
    return text[at : found.start()], found.end()


def _properties(schema: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    found = schema.get("properties")
    items = found.items() if isinstance(found, dict) else ()
    return {key: own if isinstance(own, dict) else {} for key, own in items}


def _kinds(schema: object) -> set[str]:
    """The JSON types that a schema names."""
    match schema:
        case {"type": str(kind)}:
            return {kind}
        case {"type": list(kinds)}:
            return set(map(str, kinds))
        case {"anyOf": list(choices)} | {"oneOf": list(choices)}:
            return {kind for choice in choices for kind in _kinds(choice)}
    return set()


def _typed(text: str, schema: object) -> Any:
    """Where strings have no quotes, only a tool's schema tells "7" from 7."""
    kinds = _kinds(schema)
    with suppress(ValueError):
        value, end = read_literal(text, 0)
        kind = _JSON_TYPES.get(type(value), "string" if isinstance(value, str) else "number")
        fits = kind in kinds - {"string"} or (kind == "number" and "integer" in kinds)
        if not text[end:].strip() and (fits or "string" not in kinds):
            return value
    return text
