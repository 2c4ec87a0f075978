"""What each dialect provides, and the JSON that most of them share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from tenuto.core.messages import json_value
from tenuto.text.lark import SPACE, Lark, repeated

Schemas: TypeAlias = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name

_DECODER = json.JSONDecoder(strict=False)  # models leave line breaks in strings
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Dialect(ABC):
    """Its defaults are for the commonest form: an opener, then a JSON call or a list of them."""

    name: str
    openers: tuple[str, ...]  # a call starts with one of these
    texts: tuple[str, ...]  # every control token that a call may have is in one of these
    closer = ""  # ends a call that is whole without it
    follows_prose = True  # whether a call may come after other text
    arguments_key = "arguments"

    def openers_for(self, tools: Schemas) -> tuple[str, ...]:
        return self.openers

    def before_any(self, ends: Collection[str]) -> "Dialect":
        """Without what a template writes from a marker on that ends the answer."""
        return self

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        """The calls that `text` starts with, and where they end. Else it raises ValueError.

        Once it succeeds, more text never changes the outcome.
        """
        value, end = read_json(text, len(self.openers[0]))
        return as_calls(value), end

    def write(self, calls: list[Call]) -> str:
        """The text of `calls`, as the model would have written it."""
        return self.openers[0] + write_json([call._asdict() for call in calls])

    @abstractmethod
    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        """An expression for one call of any of `tools`, or with `parallel` for one or more."""

    def trigger(self, tools: Schemas) -> str:
        """A regular expression for text after which the model is surely making a call.

        An opener alone is not enough, since an answer may merely mention it.
        """
        return rf"{re.escape(self.openers[0])}\s*(?=[\[{{])"

    def rest(self, lark: Lark, tools: Schemas) -> str:
        """An expression for the rest of the call, in any of the ways that models begin it."""
        call = self.call_rule(lark, tools)
        calls = repeated(call, f'{SPACE} "," {SPACE}', parallel=True)
        return lark.either([call, f'"[" {SPACE} {calls} {SPACE} "]"'])

    def template_id(self, call_id: str, name: str, number: int) -> str:
        """A call's id as the template wants it."""
        return call_id

    def call_rule(self, lark: Lark, tools: Schemas) -> str:
        """One call in JSON. Each schema is compiled alone, so that its `$ref`s stay its own."""
        key = self.arguments_key
        named = lark.either(
            lark.text(f'"name": {write_json(name)}, "{key}": ') + f" {lark.json(schema)}"
            for name, schema in tools.items()
        )
        return lark.either([f'"{{" {SPACE} {named} {SPACE} "}}"'])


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
