"""Hermes, Qwen and Granite 4: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from tenuto.text.dialects.dialect import Call, Dialect, Schemas
from tenuto.text.dialects.syntax import after, as_call, call_rule, read_json, repeated, write_json
from tenuto.text.lark import Lark

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Dialect):
    name = "hermes"
    clues = (OPEN, '"name"', '"arguments"')
    openers = (OPEN,)
    markers = (OPEN, CLOSE)

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        value, end = read_json(text, len(OPEN))
        return [as_call(value)], after(CLOSE, text, end)

    def write(self, calls: list[Call]) -> str:
        return "\n".join(f"{OPEN}\n{write_json(call._asdict())}\n{CLOSE}" for call in calls)

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        call = rf'{lark.marker(OPEN)} "\n" {call_rule(lark, tools)} "\n" {lark.marker(CLOSE)}'
        return repeated(call, r'"\n"', parallel)
