"""Qwen3-Coder and Qwen3.5: `<tool_call><function=name><parameter=key>value</parameter>...`.

Strings stand there without quotes, so only a tool's schema tells "7" from 7.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tenuto.text.dialects.dialect import Call, Dialect, Schemas, after, read_json, write_json
from tenuto.text.dialects.hermes import CLOSE, OPEN
from tenuto.text.lark import Lark, repeated

_FUNCTION = re.compile(rf"{OPEN}\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_END = "\n</parameter>\n"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as its template writes them


class QwenCoder(Dialect):
    name = "qwen-coder"
    clues = (OPEN, "<function=", "<parameter=")
    openers = (OPEN,)
    markers = (OPEN, CLOSE)
    closer = CLOSE

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        if not (match := _FUNCTION.match(text)):
            raise ValueError("it names no tool")
        name, at, arguments = match[1], match.end(), {}
        properties = _properties(tools.get(name, {}))
        while match := _PARAMETER.match(text, at):
            arguments[match[1]], at = _value(match[2], properties.get(match[1])), match.end()
        return [Call(name, arguments)], after(rf"</function>\s*{CLOSE}", text, at)

    def write(self, calls: list[Call]) -> str:
        return "\n".join(
            f"{OPEN}\n<function={name}>\n"
            + "".join(f"<parameter={key}>\n{_text(value)}{_END}" for key, value in given.items())
            + f"</function>\n{CLOSE}"
            for name, given in calls
        )

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        return repeated(rf'{lark.marker(OPEN)} "\n" {self.rest(lark, tools)}', r'"\n"', parallel)

    def trigger(self, tools: Schemas) -> str:
        return rf"{OPEN}\s*(?=<function)"

    def rest(self, lark: Lark, tools: Schemas) -> str:
        function = lark.either(_function_rule(lark, *tool) for tool in tools.items())
        return rf'{function} "</function>\n" {lark.marker(CLOSE)}'


def _function_rule(lark: Lark, name: str, schema: Mapping[str, Any]) -> str:
    parts = [lark.text(f"<function={name}>\n")]
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    required = schema.get("required")
    for key, own in _properties(schema).items():
        if not _is_string(own):
            value = f"{lark.json(definitions | own)} {lark.text(_END)}"
        elif isinstance(choices := own.get("enum"), list) and choices:
            value = lark.either(lark.text(f"{choice}{_END}") for choice in choices)
        else:
            value = rf'{lark.up_to("</parameter>")} "\n"'
        opening = lark.text(f"<parameter={key}>\n")
        optional = not isinstance(required, list) or key not in required
        parts.append(f"({opening} {value}){'?' * optional}")
    return " ".join(parts)


def _properties(schema: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    found = schema.get("properties")
    items = found.items() if isinstance(found, dict) else ()
    return {key: own if isinstance(own, dict) else {} for key, own in items}


def _is_string(schema: Mapping[str, Any] | None) -> bool:
    return schema is not None and schema.get("type") == "string"


def _value(text: str, schema: Mapping[str, Any] | None) -> Any:
    if not _is_string(schema):
        with suppress(ValueError):
            source = _PYTHON_WORDS.get(text.strip(), text.strip())
            value, end = read_json(source)
            if end == len(source):
                return value
    return text


def _text(value: object) -> str:
    return value if isinstance(value, str) else write_json(value)
