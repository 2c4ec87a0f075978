"""Ollama's chat templates, which are in Go's text/template. They run in the sandbox's process."""

import re

_ACTION = re.compile(r"\{\{-?\s*([^{}]*)")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"?|'[^']*'?""")
_GO = re.compile(r"^(?:/\*|(?:if|range|with|define)\s)|\$|(?<![\w\])])\.[A-Z]")
_JINJA = re.compile(r"\{%[-+]?\s*(?:for|if|set|macro)\b")


def is_go(source: str) -> bool:
    """Jinja has its statements in {% %}, and neither $ nor a name that starts with a dot."""
    actions = (_STRING.sub("text", action) for action in _ACTION.findall(source))
    return not _JINJA.search(source) and any(map(_GO.search, actions))
