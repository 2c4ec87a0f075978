"""Granite 3: `<|tool_call|>[{"name": ..., "arguments": {...}}]`."""

from collections.abc import Mapping
from typing import Any

from tenuto.text.dialects.dialect import Call, Dialect, Schemas, after, as_calls, read_json
from tenuto.text.lark import Lark, repeated

OPEN = "<|tool_call|>"
_EITHER_OPENER = r"<\|?tool_call\|?>"


class Granite(Dialect):
    name = "granite"
    openers = (OPEN, "<tool_call>")  # 3.1 writes the second, whatever its prompt says
    texts = openers

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        value, end = read_json(text, after(_EITHER_OPENER, text))
        items = value if isinstance(value, list) else [value]
        return as_calls([_named(item, tools) for item in items]), end

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        calls = repeated(self.call_rule(lark, tools), '", "', parallel)
        return f'{lark.either(map(lark.marker, self.openers))} "[" {calls} "]"'

    def trigger(self, tools: Schemas) -> str:
        return rf"{_EITHER_OPENER}\s*(?=[\[{{])"


def _named(call: object, tools: Schemas) -> object:
    """The small models often leave the name out. Arguments that fit only one tool still tell it."""
    match call:
        case {"arguments": dict(arguments), **rest} if arguments and not rest:
            names = [name for name, schema in tools.items() if _fits(set(arguments), schema)]
            if len(names) == 1:
                return {"name": names[0], "arguments": arguments}
    return call


def _fits(keys: set[str], schema: Mapping[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return False
    return set(map(str, required)) <= keys <= listed.keys()
