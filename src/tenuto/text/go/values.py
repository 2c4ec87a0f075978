"""Go's values as a template sees them, and the functions that it may call."""

import json
import operator
import re
from collections.abc import Callable
from datetime import date, timedelta
from itertools import pairwise
from typing import Any

_ESCAPED = re.compile("[<>&\u2028\u2029]")
_TYPESCRIPT = {"integer": "number", "array": "any[]", "object": "Record<string, any>"}
_TYPESCRIPT |= {name: name for name in ("string", "number", "boolean", "null")}


class Struct(dict[str, Any]):
    """Fields by their names in Go. `as_json` has them as Go encodes them."""

    def __init__(self, as_json: Any = None, /, **fields: Any) -> None:
        super().__init__(fields)
        self.as_json = fields if as_json is None else as_json


class JsonStruct(Struct):
    """Ollama prints these three as JSON."""


class JsonMap(dict[str, Any]):
    pass


class JsonList(list[Any]):
    pass


class Types(list[str]):
    """A schema's `type`, which is a list that prints as its only item."""


def to_json(value: Any) -> str:
    text = json.dumps(_plain(value), ensure_ascii=False, separators=(",", ":"))
    return _ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _plain(value: Any) -> Any:
    match value:
        case Struct():
            return {key: _plain(item) for key, item in value.as_json.items()}
        case dict():
            return {key: _plain(value[key]) for key in sorted(value)}
        case Types([only]):
            return only
        case list():
            return list(map(_plain, value))
        case float() if value.is_integer() and abs(value) < 1e21:
            return int(value)
    return value


def to_text(value: Any) -> str:
    """As Go's %v."""
    match value:
        case str(text) | Types([str(text)]):
            return text
        case JsonStruct() | JsonMap() | JsonList() | bool() | int() | float():
            return to_json(value)
        case Types([]):
            return ""
        case Struct():
            return f"{{{' '.join(map(to_text, value.values()))}}}"
        case dict():
            return f"map[{' '.join(f'{key}:{to_text(value[key])}' for key in sorted(value))}]"
        case list():
            return f"[{' '.join(map(to_text, value))}]"
    return "<nil>"


def _print(*values: Any) -> str:
    """A space goes between two values of which neither is text."""
    text = "".join(map(to_text, values[:1]))
    for before, value in pairwise(values):
        text += " " * (not isinstance(before, str) and not isinstance(value, str)) + to_text(value)
    return text


def _printf(pattern: str, *values: Any) -> str:
    remaining = iter(values)

    def written(verb: re.Match[str]) -> str:
        if verb[2] == "%":
            return "%"
        value = next(remaining)
        if verb[2] == "q":
            return json.dumps(to_text(value), ensure_ascii=False)
        return f"%{verb[1]}s" % to_text(value) if verb[2] in "svt" else verb[0] % value

    return re.sub(r"%([-+ 0#]*\d*(?:\.\d+)?)(.)", written, pattern)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key)
        elif key < 0:
            raise IndexError(f"the index {key} is out of range")
        else:
            value = (_bytes(value) if isinstance(value, str) else value)[key]
    return value


def _slice(value: Any, start: int = 0, stop: int | None = None) -> Any:
    if isinstance(value, str):
        return _bytes(value)[start:stop].decode(errors="surrogatepass")
    if not 0 <= start <= (len(value) if stop is None else stop) <= len(value):
        raise IndexError("a slice is out of range")
    return type(value)(value[start:stop])


def typescript(schema: Any) -> str:
    if not isinstance(schema, Struct):
        return "any"
    kinds = [*map(typescript, schema["AnyOf"])] or [
        _TYPESCRIPT.get(t, "any") for t in schema["Type"]
    ]
    return " | ".join(kinds) or "any"


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("ne", "lt", "le", "gt", "ge")},
    "eq": lambda value, *others: value in others,
    "not": operator.not_,
    "len": lambda value: len(_bytes(value) if isinstance(value, str) else value),
    "index": _index,
    "slice": _slice,
    "print": _print,
    "printf": _printf,
    "println": lambda *values: " ".join(map(to_text, values)) + "\n",
    "json": to_json,
    "toTypeScriptType": typescript,
    "currentDate": lambda *_: date.today().isoformat(),
    "yesterdayDate": lambda *_: (date.today() - timedelta(1)).isoformat(),
}
