"""What a model writes in an answer besides its text, as far as its chat template shows that."""

import re
from dataclasses import dataclass
from functools import lru_cache

from tenuto.text.dialects import DIALECTS, Dialect, harmony
from tenuto.text.learning import Probe, learn_dialect, learn_thinking, learn_wrappers
from tenuto.text.template import Template

EFFORTS = ("low", "medium", "high", "max")

_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<ifm|think>", "</ifm|think>"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)
# Some templates leave calls to the client. Their own words about tools then tell the dialect.
_INSTRUCTIONS = {
    "granite": ("<|tool_call|>",),
    "qwen-coder": ("<tool_call>", "<function=", "<parameter="),
    "hermes": ("<tool_call>", '"name"', '"arguments"'),
    "lfm": ("List of tools: ",),
    "llama3": ("<|start_header_id|>", '"parameters": '),
    "mistral-list": ("[AVAILABLE_TOOLS]",),
}
_OTHER_NAMES = {
    "max": ("max", "xhigh", "high"),
    "medium": ("medium", "high"),
    "high": ("high", "xhigh"),
}


@dataclass(frozen=True)
class Markup:
    thinking: tuple[str, str] | None = None  # the tags around it
    wrappers: tuple[str, ...] = ()  # around its text or between its parts, and no part of either
    dialect: Dialect | None = None
    knows_tools: bool = False  # whether or not Tenuto can read its calls
    lists_tools: bool = False  # the template shows the model those that are offered

    @property
    def capabilities(self) -> tuple[str, ...]:
        return ("tools",) * bool(self.dialect) + ("thinking",) * bool(self.thinking)


def capabilities(template: Template) -> tuple[str, ...]:
    """Which of "tools" and "thinking" it has, in a form that Tenuto reads."""
    both = (markup_of(one).capabilities for one in (template.for_tools or template, template))
    return tuple(dict.fromkeys(name for own in both for name in own))


@lru_cache(maxsize=64)
def markup_of(template: Template) -> Markup:
    """The first call renders a few made-up conversations."""
    probe, source = Probe(template), template.source
    if "<|channel|>" in source and probe.prompt().rstrip().endswith("<|start|>assistant"):
        dialect = DIALECTS["harmony"] if probe.offer() else None
        return Markup(harmony.THINKING, harmony.WRAPPERS, dialect, bool(dialect), bool(dialect))
    usual = next((tags for tags in _THINKING_TAGS if any(tag in source for tag in tags)), None)
    thinking = learn_thinking(probe, usual) or usual
    wrappers = learn_wrappers(probe, thinking)
    if not re.search(r"tools|tool_calls|\.Tool", source):
        return Markup(thinking, wrappers)
    offer, shows_calls = probe.offer(), probe.calls() is not None
    if shows_calls:
        dialect, wrappers = learn_dialect(probe, thinking, wrappers)
    else:
        text = offer and offer + source
        named = (name for name, words in _INSTRUCTIONS.items() if all(w in text for w in words))
        dialect = DIALECTS.get(next(named, ""))
    knows_tools = bool(offer or shows_calls or "tool_calls" in source)
    return Markup(thinking, wrappers, dialect, knows_tools, bool(offer))


@lru_cache(maxsize=64)
def thinking_variables(template: Template, wanted: bool | str) -> dict[str, bool | str]:
    """What makes a template think so much, or comes closest. Some have only efforts."""
    probe, markup = Probe(template), markup_of(template)
    switch: dict[str, bool | str] = dict.fromkeys(("enable_thinking", "thinking"), bool(wanted))
    if isinstance(wanted, str):
        names = _OTHER_NAMES.get(wanted, (wanted,))
        efforts = [
            n
            for n in names
            if n in ("low", "medium", "high") or re.search(rf"\b{n}\b", template.source)
        ]
    elif wanted:
        efforts = ["high"] * bool(
            markup.thinking and probe.prompt().rstrip().endswith(markup.thinking[1])
        )
    else:
        efforts = ["low"] * (markup.thinking == harmony.THINKING)
    accepted = (effort for effort in efforts if probe.prompt(reasoning_effort=effort))
    return switch | ({"reasoning_effort": effort} if (effort := next(accepted, "")) else {})
