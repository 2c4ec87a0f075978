"""From what a request asks of an answer to the `Shape` that its decoder and its parser follow."""

from collections.abc import Mapping
from typing import Any

from tenuto.errors import SettingsError
from tenuto.sequence import Shape
from tenuto.text.lark import Lark, leading_marker
from tenuto.text.prompt import Prompt
from tenuto.text.tools import Offer

_GAP = r"/[ \n]{1,4}/?"


def shape_of(
    prompt: Prompt,
    markers: Mapping[str, int],
    format: str | Mapping[str, Any] | None,
    offer: Offer | None = None,
    may_think: bool = True,
) -> Shape:
    thinking, dialect = prompt.thinking, prompt.dialect if offer else None
    if offer and offer.required and prompt.prefill.strip():
        raise SettingsError(
            "A required tool call cannot continue the assistant's last message. "
            "Leave that out, or set continue_final_message to false."
        )
    lark = Lark(markers)
    grammar = None
    if start := _answer_rule(lark, prompt, format, offer):
        if thinking and thinking.begun:
            start = f"{lark.up_to(thinking.end)} {_GAP} {start}"
        elif thinking and may_think:
            start = f"({lark.marker(thinking.start)} {lark.up_to(thinking.end)} {_GAP})? {start}"
        grammar = lark.source(start)
    read = (*(dialect.markers if dialect else ()), *(thinking[:2] if thinking else ()))
    spelled = filter(None, (leading_marker(text, markers) for text in read))
    return Shape(
        grammar=grammar,
        prefill=prompt.prefill.lstrip() if grammar else "",
        thinking=thinking,
        dialect=dialect.name if dialect else None,
        tools=offer.schemas if offer else {},
        parallel=not offer or offer.parallel,
        spellings={markers[text]: text for text in spelled},
    )


def _answer_rule(
    lark: Lark, prompt: Prompt, format: str | Mapping[str, Any] | None, offer: Offer | None
) -> str | None:
    """With both a format and tools, the model chooses between an answer and calls."""
    required = offer is not None and offer.required
    choices = []
    if format is not None and not required:
        choices.append(lark.json({"type": "object"} if isinstance(format, str) else format))
    if offer and prompt.dialect and (required or choices):
        choices.append(prompt.dialect.rule(lark, offer.schemas, offer.parallel))
    return lark.either(choices) if choices else None
