"""Mistral: `[TOOL_CALLS]name[ARGS]{...}`, and in its older models `[TOOL_CALLS][{...}]`."""

import hashlib
import re

from tenuto.text.dialects.dialect import Call, Dialect, Schemas, as_call, read_json, write_json
from tenuto.text.lark import Lark, repeated

OPEN, ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

_HEAD = re.compile(r"\[TOOL_CALLS\]([^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")


class MistralList(Dialect):
    name = "mistral-list"
    openers = (OPEN,)
    texts = (OPEN, ID, ARGS)

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        calls = repeated(self.call_rule(lark, tools), '", "', parallel)
        return f'{lark.marker(OPEN)} " "? "[" {calls} "]"'

    def template_id(self, call_id: str, name: str, number: int) -> str:
        """The templates refuse all but nine letters and digits."""
        if re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]


class Mistral(MistralList):
    name = "mistral"

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        if not (head := _HEAD.match(text)):
            raise ValueError("it names no tool")
        arguments, end = read_json(text, head.end())
        return [as_call({"name": head[1].strip(), "arguments": arguments})], end

    def write(self, calls: list[Call]) -> str:
        return "".join(f"{OPEN}{name}{ARGS}{write_json(arguments)}" for name, arguments in calls)

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        call = lark.either(
            f"{lark.marker(OPEN)} {lark.text(name)} {lark.marker(ARGS)} {lark.json(schema)}"
            for name, schema in tools.items()
        )
        return repeated(call, "", parallel)

    def trigger(self, tools: Schemas) -> str:
        return rf"{re.escape(OPEN)}(?=\w)"

    def rest(self, lark: Lark, tools: Schemas) -> str:
        between = f"({lark.marker(ID)} /[A-Za-z0-9]{{1,32}}/)? {lark.marker(ARGS)}"
        return lark.either(
            f"{lark.text(name)} {between} {lark.json(schema)}" for name, schema in tools.items()
        )
