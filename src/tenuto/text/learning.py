"""Works out a model's markup from its own template, so that a new model needs no new code.

The template renders made-up conversations, whose every word is known. What it puts between those
words is what the model was trained to write. A dialect counts only if it reads those calls back.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, TypeAlias

from tenuto.core.errors import TemplateError
from tenuto.core.messages import THINKING_KEYS
from tenuto.text.answer import split_calls
from tenuto.text.dialects import DIALECTS, Call, Dialect
from tenuto.text.dialects.arguments import Arguments
from tenuto.text.dialects.dialect import read_json, write_json
from tenuto.text.dialects.framed import Frame, Framed
from tenuto.text.dialects.pattern import (
    ID,
    KEY,
    NAME,
    NUMBER,
    TAG,
    TYPE,
    shared_end,
    shared_start,
)
from tenuto.text.template import RefusalError, Template

Tags: TypeAlias = tuple[str, str] | None

_QUESTION, _THOUGHT, _TEXT, _TOOL = "Zquestion", "Zthought", "Ztext", "ztool"
_IDS = ("Zcallidaa", "Zcallidbb")
# Strings come first and last, also when the keys are sorted.
_ARGUMENTS = {"zkeya": "Za", "zkeyb": "Zb", "zkeyd": 97531, "zkeyc": "Z\\c", "zkeye": "Ze"}
_SCHEMA = {
    "type": "object",
    "properties": {
        key: {"type": "string" if isinstance(value, str) else "integer", "description": "About."}
        for key, value in _ARGUMENTS.items()
    },
    "required": list(_ARGUMENTS),
}
_TOOLS = [
    {"type": "function", "function": {"name": _TOOL, "description": "Does.", "parameters": _SCHEMA}}
]
_THINKING = dict.fromkeys(THINKING_KEYS, _THOUGHT)
# A tag with the word that it may carry, as in <|channel|>final. Or a word before a tag: to=user<|..
_UNIT = re.compile(rf"(?: ?to=\w+)?(?:{TAG})(?:[a-z]+(?![a-z:=(]))?")


class Probe:
    """Each method gives what follows the user's question, or nothing if the template refuses."""

    def __init__(self, template: Template) -> None:
        self._template, self._has_failed = template, False
        self.source = template.source
        self.calls, self.prompt = cache(self._calls), cache(self._prompt)

    def _prompt(self, think: bool = True, **variables: Any) -> str:
        variables |= {"enable_thinking": think, "thinking": think}
        return self._render(add_generation_prompt=True, **variables).rpartition(_QUESTION)[2]

    def offer(self) -> str:
        """The whole prompt, if it shows the tool."""
        text = self._render(add_generation_prompt=True, tools=_TOOLS, xml_tools=_TOOLS)
        return text if _TOOL in text else ""

    def answer(self, **fields: Any) -> str:
        """What the model writes: the answer, less what its prompt would have had."""
        text, shared = self.turn(**fields), shared_start(self.prompt(), self.prompt(False))
        if self.prompt(False)[len(shared) :][:1].isalpha():  # a tag and its word stay together
            shared = re.sub(rf"(?:{TAG})\Z", "", shared)
        return text.removeprefix(shared_start(text, shared))

    def turn(self, **fields: Any) -> str:
        message = {"role": "assistant", "content": _TEXT, "reasoning_content": "", **fields}
        tools = {"tools": _TOOLS} if "tool_calls" in fields else {}
        text = self._render(message, enable_thinking=True, thinking=True, **tools)
        return text.rpartition(_QUESTION)[2]

    def _calls(self) -> tuple[str, bool] | None:
        """Two calls, or else one, and whether the tool's name had to be in their ids."""
        named = [f"functions.{_TOOL}:{n}" for n in range(2)]
        forms = (("", _ARGUMENTS), (None, write_json(_ARGUMENTS)))  # the second is OpenAI's
        for (content, arguments), ids in product(forms, (_IDS, _IDS[:1], named)):
            function = {"name": _TOOL, "arguments": arguments}
            calls = [{"id": own, "type": "function", "function": function} for own in ids]
            text = self.answer(content=content, tool_calls=calls)
            if _TOOL in text and "Ze" in text:
                return text, _TOOL in ids[0]
        return None

    def _render(self, *answer: dict[str, Any], **variables: Any) -> str:
        given = {"messages": [{"role": "user", "content": _QUESTION}, *answer], **variables}
        usual = {"bos_token": "", "eos_token": "", "add_generation_prompt": False}
        padding: list[Any] | None
        for padding in () if self._has_failed else (None, []):
            try:
                return self._template.render(
                    usual | {"tools": padding, "documents": padding} | given
                )
            except RefusalError:
                continue
            except TemplateError:  # it may have taken seconds, and would again
                self._has_failed = True
                break
        return ""


def learn_thinking(probe: Probe, usual: Tags) -> Tags:
    """`usual` are well-known tags that the template mentions."""
    before, found, rest = probe.answer(**_THINKING).partition(_THOUGHT)
    end = _UNIT.match(rest.partition(_TEXT)[0].lstrip())
    if not (found and end) or (usual and rest.lstrip().startswith(usual[1])):
        return None
    if _UNIT.match(before.lstrip()):
        return before.strip(), end[0]
    prompt = probe.turn(**_THINKING).partition(_THOUGHT)[0].removesuffix(before)
    tags = list(re.finditer(TAG, prompt))  # the last is where thinking starts
    return ((prompt[tags[-1].start() :] + before).strip(), end[0]) if tags else None


def learn_wrappers(probe: Probe, thinking: Tags) -> tuple[str, ...]:
    """Most models have none: their text comes at once, and runs to the end of the answer."""
    before, found, closing = probe.answer().partition(_TEXT)
    between = probe.answer(**_THINKING).partition(_THOUGHT)[2].rpartition(_TEXT)[0]
    for tag in thinking or ():
        between, before = between.replace(tag, "", 1), before.replace(tag, "", 1)
    opening = _UNIT.findall(f"{between}\n{before}")
    return tuple(dict.fromkeys(opening + _UNIT.findall(closing))) if found and opening else ()


def learn_dialect(
    probe: Probe, thinking: Tags, wrappers: tuple[str, ...]
) -> tuple[Dialect | None, tuple[str, ...]]:
    """The dialect, and the wrappers with those that stand between calls."""
    text, ids_are_names = probe.calls() or ("", False)
    ending = probe.answer().partition(_TEXT)[2]
    leading = "|".join(map(re.escape, (*(thinking or ()), *wrappers, " ", "\n")))
    text = re.sub(rf"\A(?:{leading})*", "", text.removesuffix(shared_end(text, ending))).rstrip()
    expected = [Call(_TOOL, _ARGUMENTS)] * text.count("Ze")
    candidates = [] if ids_are_names else [(known, wrappers) for known in DIALECTS.values()]
    with suppress(ValueError, IndexError):
        frame = replace(_frame(text), ids_are_names=ids_are_names)
        between = () if frame.section_open else _UNIT.findall(frame.separator)
        shared = (unit for unit in _UNIT.findall(ending) if unit in frame.head[: len(unit)])
        if frame.arguments and "<![CDATA[" in probe.source:
            frame = replace(frame, arguments=replace(frame.arguments, has_cdata=True))
        candidates.append((Framed(frame), tuple(dict.fromkeys((*wrappers, *between, *shared)))))
    for dialect, own in candidates:
        left, calls = split_calls(text, dialect, {_TOOL: _SCHEMA}, own)
        is_end = re.fullmatch(TAG, left.strip()) and text.endswith(left) and "/" not in left
        if calls == expected and (not left.strip() or is_end):
            return dialect, own
    return None, wrappers


def _frame(text: str) -> Frame:
    """Raises ValueError or IndexError if the text has no form that a frame can describe."""
    text = re.sub("|".join(_IDS), ID, text).replace(_TOOL, NAME)
    text = re.sub(r"(?<=[\"':#])[0-2](?![\w.])", NUMBER, text)
    spans, arguments = list(_json_spans(text)), None
    if not spans:
        arguments, spans = _arguments(text)
    before, rest = text[: spans[0][0]], text[spans[-1][1] :]
    if NAME not in before:
        raise ValueError("the name follows the arguments")
    if len(spans) == 1:
        return Frame(before, rest.rstrip(), arguments=arguments)
    between = text[spans[0][1] : spans[1][0]]
    head = shared_end(before, between)
    tail = shared_start(between.removesuffix(head), rest)
    separator, section = between.removesuffix(head).removeprefix(tail), before.removesuffix(head)
    if not section:  # white space at the end of a call would wait for the next
        separator, tail = tail[len(tail.rstrip()) :] + separator, tail.rstrip()
    close = rest.removeprefix(tail).rstrip() if section else ""
    if NAME not in head or (section and not close):
        raise ValueError("calls have no common form, or no end")
    return Frame(head, tail, separator, section, close, arguments)


def _json_spans(text: str) -> Iterator[tuple[int, int]]:
    for opening in re.finditer(r'\{\s*"zkeya"', text):
        value, end = read_json(text, opening.start())
        if value == _ARGUMENTS:
            yield opening.start(), end


def _arguments(text: str) -> tuple[Arguments, list[tuple[int, int]]]:
    """How they are written, and where each call has them."""
    parts = re.split(r"(zkey[a-e]|Z\\*[a-e]|97531)", text)
    words, fixed = parts[1::2], parts[2::2]  # each of the latter follows one of the former
    if words[:3] != ["zkeya", "Za", "zkeyb"]:
        raise ValueError("a key is missing or repeated")
    gap, number = fixed[1], words.index("97531")
    lead = shared_end(parts[0], gap)
    close = shared_start(gap.removesuffix(lead), fixed[-1])
    separator = gap.removesuffix(lead).removeprefix(close)
    arguments = Arguments(
        string_open=lead + KEY + fixed[0],
        string_close=close,
        other_open=lead + KEY + re.sub("number|integer", TYPE, fixed[number - 1]),
        other_close=fixed[number].removesuffix(separator + lead),
        separator=separator,
        escapes="Z\\\\c" in words,
        is_sorted=words.index("zkeyc") < number,
    )
    starts = (found.start() - len(lead) for found in re.finditer("zkeya", text))
    ends = (found.end() + len(close) for found in re.finditer("Ze", text))
    return arguments, list(zip(starts, ends, strict=True))
