"""llguidance follows rules and `$ref`s by recursion, and a long chain of either overflows its
stack. So a grammar from a file must look like those that `text.lark` writes."""

import json
import re

from tenuto.core.settings import MAX_SCHEMA_OBJECTS

_MAX_DEPTH = 32
_MAX_OBJECTS = 2 * MAX_SCHEMA_OBJECTS  # a dialect wraps a tool's schema in more
_LITERAL = re.compile(r'"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])*/', re.DOTALL)


def check_grammar(grammar: str) -> None:
    """Raises a `ValueError` unless each rule rests on a few earlier ones, or on a small schema."""
    start, *rules = re.split(r"(?<!\\)\n", grammar)
    depths: dict[str, int] = {}
    for rule in (*rules, start):
        name, _, body = rule.partition(": ")
        objects: list[object] = []
        if body.startswith("%json "):
            json.loads(body.removeprefix("%json "), object_hook=objects.append)
            body = ""
        used = re.findall(r"%|[^\W\d]\w*", _LITERAL.sub("", body))
        depth = 1 + max((depths.get(other, _MAX_DEPTH) for other in used), default=0)
        if depth > _MAX_DEPTH or len(objects) > _MAX_OBJECTS:
            raise ValueError("the grammar is not one of ours")
        depths[name.removesuffix("[lazy]")] = depth
