"""Values as JSON, Python and Gemma write them. Gemma quotes with a marker, and escapes nothing."""

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

from tenuto.core.messages import valid_text
from tenuto.text.dialects.dialect import after, read_json, write_json
from tenuto.text.lark import Lark, optional_items

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_BARE_KEY = re.compile(r"\s*([^\s\"':{}][^:{}\n]*):")
_MAX_DEPTH = 32
_SCHEMA_DEPTH = 5  # below it, a grammar allows any value of a few levels


def read_literal(text: str, at: int, quote: str = "", depth: int = 0) -> tuple[Any, int]:
    """The value that comes next, and where it ends. Else it raises ValueError."""
    at = after("", text, at)
    if quote and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if string := _STRING.match(text, at):
        return _unescaped(string[0]), string.end()
    if word := re.compile("|".join(_WORDS)).match(text, at):
        return _WORDS[word[0]], word.end()
    if text[at : at + 1] not in ("[", "{"):
        return read_json(text, at)
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    items: dict[Any, Any] = {}
    is_list, at = text[at] == "[", at + 1
    while not (closing := re.compile(r"\s*\]" if is_list else r"\s*\}").match(text, at)):
        at = after(",", text, at) if items else at
        key, at = (len(items), at) if is_list else _read_key(text, at, quote)
        items[key], at = read_literal(text, at, quote, depth + 1)
    return list(items.values()) if is_list else items, closing.end()


def _read_key(text: str, at: int, quote: str) -> tuple[str, int]:
    if (bare := _BARE_KEY.match(text, at)) and not (quote and bare[1].startswith(quote)):
        return bare[1], bare.end()
    key, at = read_literal(text, at, quote, _MAX_DEPTH + 1)
    return str(key), after(":", text, at)


def _unescaped(string: str) -> str:
    try:
        return str(read_json(string)[0])
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape such as \d
            return valid_text(ast.literal_eval(string.replace("\n", r"\n").replace("\r", r"\r")))
    except SyntaxError as error:
        raise ValueError("an escape is wrong") from error


def write_quoted(value: Any, quote: str) -> str:
    match value:
        case str():
            return f"{quote}{value}{quote}"
        case dict():
            return f"{{{','.join(f'{k}:{write_quoted(v, quote)}' for k, v in value.items())}}}"
        case list():
            return f"[{','.join(write_quoted(item, quote) for item in value)}]"
    return write_json(value)


def quoted_rule(
    lark: Lark, schema: Any, quote: str, definitions: Mapping[str, Any], depth: int = 0
) -> str:
    """An expression for a value of `schema`, as `write_quoted` writes it, with sorted keys."""

    def inner(own: Any, deeper: int = 1) -> str:
        return quoted_rule(lark, own, quote, definitions, depth + deeper)

    schema = schema if isinstance(schema, dict) and depth < _SCHEMA_DEPTH else {}
    match schema:
        case {"$ref": str(reference)}:
            return inner(definitions.get(reference.rpartition("/")[2]))
        case {"enum": [_, *_] as values}:
            return lark.either(lark.marker(write_quoted(value, quote)) for value in values)
        case {"const": value}:
            return lark.either([lark.marker(write_quoted(value, quote))])
        case {"anyOf": [_, *_] as choices} | {"oneOf": [_, *_] as choices}:
            return lark.either(map(inner, choices))
        case {"type": [_, *_] as kinds}:
            return lark.either(inner(schema | {"type": kind}) for kind in kinds)
        case {"type": "string"}:
            return lark.either([f"{lark.marker(quote)} {lark.up_to(quote)}"])
        case {"type": "number" | "integer" | "boolean" | "null"}:
            return lark.json(schema)
        case {"properties": dict(properties)} if properties:
            required = schema.get("required") or ()
            members = [
                (f"{lark.text(f'{key}:')} {inner(own)}", key in required)
                for key, own in sorted(properties.items(), key=lambda pair: pair[0].lower())
            ]
            return lark.either([f'"{{" {optional_items(lark, members, lark.text(","))} "}}"'])
        case {"type": "array"}:
            return _list(lark, "[", inner(schema.get("items")), "]")
    return _anything(lark, quote, 3, only_objects=schema.get("type") == "object")


def _anything(lark: Lark, quote: str, levels: int, *, only_objects: bool = False) -> str:
    string = f"{lark.marker(quote)} {lark.up_to(quote)}"
    choices = [string, lark.json({"type": ["number", "boolean", "null"]})]
    if levels:
        inner = _anything(lark, quote, levels - 1)
        members = _list(lark, "{", f"/[A-Za-z0-9_$.-]{{1,64}}:/ {inner}", "}")
        choices = [members] if only_objects else [*choices, members, _list(lark, "[", inner, "]")]
    return lark.either(choices)


def _list(lark: Lark, opening: str, item: str, closing: str) -> str:
    return lark.either([f'"{opening}" ({item} ("," {item})*)? "{closing}"'])
