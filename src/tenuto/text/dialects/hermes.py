"""Hermes, Qwen and Granite 4: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from tenuto.text.dialects.dialect import Call, Dialect, Schemas, after, write_json
from tenuto.text.lark import SPACE, Lark, repeated

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Dialect):
    name = "hermes"
    openers = (OPEN,)
    texts = (OPEN, CLOSE)
    closer = CLOSE

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        calls, end = super().read(text, tools)
        return calls, after(CLOSE, text, end)

    def write(self, calls: list[Call]) -> str:
        return "\n".join(f"{OPEN}\n{write_json(call._asdict())}\n{CLOSE}" for call in calls)

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        call = rf'{lark.marker(OPEN)} "\n" {self.call_rule(lark, tools)} "\n" {lark.marker(CLOSE)}'
        return repeated(call, r'"\n"', parallel)

    def rest(self, lark: Lark, tools: Schemas) -> str:
        """SmolLM2 puts its calls in a list."""
        return f"{super().rest(lark, tools)} {SPACE} {lark.marker(CLOSE)}"
