"""Hermes, Qwen and Granite 4: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from tenuto.text.dialects.dialect import Call, Dialect, Schemas
from tenuto.text.dialects.syntax import (
    after,
    as_calls,
    call_or_list_rule,
    call_rule,
    read_json,
    repeated,
    write_json,
)
from tenuto.text.lark import SPACE, Lark

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Dialect):
    name = "hermes"
    clues = (OPEN, '"name"', '"arguments"')
    openers = (OPEN,)
    markers = (OPEN, CLOSE)
    closer = CLOSE

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        value, end = read_json(text, len(OPEN))
        return as_calls(value), after(CLOSE, text, end)

    def write(self, calls: list[Call]) -> str:
        return "\n".join(f"{OPEN}\n{write_json(call._asdict())}\n{CLOSE}" for call in calls)

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        call = rf'{lark.marker(OPEN)} "\n" {call_rule(lark, tools)} "\n" {lark.marker(CLOSE)}'
        return repeated(call, r'"\n"', parallel)

    def trigger(self, tools: Schemas) -> str:
        return rf"{OPEN}\s*(?=[\[{{])"

    def rest(self, lark: Lark, tools: Schemas) -> str:
        """SmolLM2 puts its calls in a list."""
        return f"{call_or_list_rule(lark, tools)} {SPACE} {lark.marker(CLOSE)}"
