"""The JSON that most dialects share: reading it, writing it, and its grammar."""

import json
import re
from typing import Any

from tenuto.core.messages import json_value
from tenuto.text.dialects.dialect import Call, Schemas
from tenuto.text.lark import SPACE, Lark

_DECODER = json.JSONDecoder(strict=False)  # models leave line breaks in strings
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


def after(pattern: str, text: str, at: int = 0) -> int:
    """Where `pattern` ends, which must come next but for white space."""
    if match := re.compile(rf"\s*(?:{pattern})").match(text, at):
        return match.end()
    raise ValueError(f"{pattern} is missing")


def read_json(text: str, at: int = 0) -> tuple[Any, int]:
    """The value that comes next, and where it ends. It can be written as JSON again."""
    try:
        value, end = _DECODER.raw_decode(text, after("", text, at))
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    value = json_value(value, "A call")
    json.dumps(value, allow_nan=False)
    return value, end


def as_call(value: object) -> Call:
    if not isinstance(value, dict) or not value.keys() <= _CALL_KEYS:
        raise ValueError("it is no call")
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments, _ = read_json(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("it is no call")
    return Call(name, arguments)


def as_calls(value: object) -> list[Call]:
    return list(map(as_call, value if isinstance(value, list) and value else [value]))


def write_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def call_rule(lark: Lark, tools: Schemas, key: str = "arguments") -> str:
    """Each schema is compiled by itself, so that its `$ref`s keep their meaning."""
    named = lark.either(
        lark.text(f'"name": {write_json(name)}, "{key}": ') + f" {lark.json(schema)}"
        for name, schema in tools.items()
    )
    return lark.either([f'"{{" {SPACE} {named} {SPACE} "}}"'])


def call_or_list_rule(lark: Lark, tools: Schemas) -> str:
    call = call_rule(lark, tools)
    calls = repeated(call, f'{SPACE} "," {SPACE}', parallel=True)
    return lark.either([call, f'"[" {SPACE} {calls} {SPACE} "]"'])


def repeated(rule: str, separator: str, parallel: bool) -> str:
    return f"{rule} ({separator} {rule})*" if parallel else rule
