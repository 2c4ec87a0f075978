"""gpt-oss's Harmony. An answer is several messages, each on a channel, and a call is one of them:

    <|channel|>analysis<|message|>THINKING<|end|><|start|>assistant
    <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}

Its template names the tool before the channel, and the model mostly does so after it.
"""

import re

from tenuto.text.dialects.dialect import Call, Dialect, Schemas, as_call, read_json, write_json
from tenuto.text.lark import Lark

THINKING = ("<|channel|>analysis<|message|>", "<|end|>")
WRAPPERS = (
    "<|start|>assistant", "<|channel|>final", "<|channel|>commentary", "<|channel|>analysis",
    "<|message|>", "<|end|>", " <|constrain|>json", "<|constrain|>json",
)  # fmt: skip

_TO = "to=functions."
_ON_CHANNEL = f"<|channel|>commentary {_TO}"
_HEAD = re.compile(
    rf"(?:<\|channel\|>commentary )?{re.escape(_TO)}([^<\n]+?)\s*(?:<\|channel\|>\w+\s*)?"
    r"(?:<\|constrain\|>\s*\w+|(?<=\s)json)?\s*<\|message\|>"
)


class Harmony(Dialect):
    name = "harmony"
    openers = (_ON_CHANNEL, _TO)
    texts = ("<|channel|>", "<|constrain|>", "<|message|>")

    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        if not (head := _HEAD.match(text)):
            raise ValueError("it names no tool")
        arguments, end = read_json(text, head.end())
        return [as_call({"name": head[1], "arguments": arguments})], end

    def write(self, calls: list[Call]) -> str:
        return "".join(
            f"{_ON_CHANNEL}{name} <|constrain|>json<|message|>{write_json(arguments)}"
            for name, arguments in calls
        )

    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        """The token that ends a call also ends the answer, so there is never a second."""
        return f"{lark.marker(_ON_CHANNEL)} {self.rest(lark, tools)}"

    def trigger(self, tools: Schemas) -> str:
        return rf"(?:\A|assistant|commentary|analysis) ?{re.escape(_TO)}"

    def rest(self, lark: Lark, tools: Schemas) -> str:
        channel, constrain = lark.marker("<|channel|>commentary"), lark.marker("<|constrain|>")
        between = (
            f'{channel}? (" json" | " "? {constrain} " "? "json")? {lark.marker("<|message|>")}'
        )
        return lark.either(
            f"{lark.text(name)} {between} {lark.json(schema)}" for name, schema in tools.items()
        )
