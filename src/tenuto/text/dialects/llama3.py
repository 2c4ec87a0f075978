"""Llama 3: a bare `{"name": ..., "parameters": {...}}`, at times after `<|python_tag|>`."""

import re

from tenuto.text.dialects.dialect import Call, Dialect, Schemas, as_call, read_json, write_json
from tenuto.text.lark import Lark, repeated

TAG = "<|python_tag|>"


class Llama3(Dialect):
    name = "llama3"
    openers = (TAG, "{", ";")
    texts = (TAG,)
    follows_prose = False
    arguments_key = "parameters"

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        start = next((len(lead) for lead in (TAG, ";") if text.startswith(lead)), 0)
        value, end = read_json(text, start)
        call = as_call(value)
        if len(value) < 2:
            raise ValueError("a name alone is more likely an answer")
        return [call], end

    def write(self, calls: list[Call]) -> str:
        return "; ".join(write_json({"name": name, "parameters": given}) for name, given in calls)

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        calls = repeated(self.call_rule(lark, tools), '"; "', parallel)
        return f"{lark.marker(TAG)}? {calls}"

    def trigger(self, tools: Schemas) -> str:
        """Without the tag, only a tool's name tells a call from an answer in JSON."""
        names = "|".join(re.escape(write_json(name)) for name in tools)
        named = rf'\{{"name": (?:{names}), "parameters"'
        return rf"\A\s*(?:{re.escape(TAG)}\s*(?=\{{)|;?\s*(?={named}))"

    def rest(self, lark: Lark, tools: Schemas) -> str:
        return self.call_rule(lark, tools)
