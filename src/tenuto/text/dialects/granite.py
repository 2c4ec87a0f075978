"""Granite 3: `<|tool_call|>[{"name": ..., "arguments": {...}}]`."""

from tenuto.text.dialects.dialect import (
    Call,
    Dialect,
    Schemas,
    after,
    as_calls,
    call_rule,
    read_json,
    repeated,
    write_json,
)
from tenuto.text.lark import Lark

OPEN = "<|tool_call|>"


class Granite(Dialect):
    name = "granite"
    clues = (OPEN,)
    openers = (OPEN, "<tool_call>")  # 3.1 writes the second, whatever its prompt says
    markers = openers

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        value, end = read_json(text, after(r"<\|?tool_call\|?>", text))
        return as_calls(value), end

    def write(self, calls: list[Call]) -> str:
        return OPEN + write_json([call._asdict() for call in calls])

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        calls = repeated(call_rule(lark, tools), '", "', parallel)
        return f'{lark.either(map(lark.marker, self.openers))} "[" {calls} "]"'
