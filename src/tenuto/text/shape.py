"""From what a request asks of an answer to the `Shape` that its decoder and its parser follow."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tenuto.core.errors import SettingsError
from tenuto.core.sequence import Shape, Thinking
from tenuto.text.lark import Lark, split_markers
from tenuto.text.prompt import Prompt
from tenuto.text.schema import schema_of_format
from tenuto.text.schema_subset import enforce_format, enforce_parameters
from tenuto.text.tools import ToolOffer

_GAP = r"/[ \n]{1,4}/?"
_MOST_WRAPPERS = 6  # before an answer's text or calls. The model knows which it needs.


def shape_of(
    prompt: Prompt,
    markers: Mapping[str, int],
    format: str | Mapping[str, Any] | None,
    offer: ToolOffer | None = None,
    may_think: bool = True,
) -> tuple[Shape, list[str]]:
    """The answer's `Shape`, and a notice for each schema that cannot be enforced in full."""
    thinking, dialect = prompt.thinking, prompt.dialect if offer else None
    required = offer is not None and offer.required
    if required and prompt.prefill.strip():
        raise SettingsError(
            "A required tool call cannot continue the assistant's last message. "
            "Leave that out, or set continue_final_message to false."
        )
    read = (*(dialect.texts if dialect else ()), *(thinking[:2] if thinking else ()))
    parts = split_markers("\0".join((*read, *prompt.wrappers)), markers)
    shape = Shape(
        thinking=thinking,
        dialect=dialect.name if dialect else None,
        tools=offer.schemas if offer else {},
        parallel=not offer or offer.parallel,
        spellings={markers[text]: text for text in parts if text in markers},
        wrappers=prompt.wrappers,
    )

    lark, choices, notices, tools = Lark(markers), [], [], {}
    for name, schema in shape.tools.items():
        tools[name], unenforced = enforce_parameters(dict(schema), name)
        notices += unenforced
    if format is not None and not required:
        schema, unenforced = enforce_format(schema_of_format(format))
        notices += unenforced
        choices.append(lark.json(schema))
    if dialect and (required or choices):  # with both, the model chooses between answer and calls
        choices.append(dialect.rule(lark, tools, shape.parallel))

    if choices:
        answer = lark.either(choices)
        if prompt.wrappers and not prompt.prefill.strip():
            wrapper = lark.either(map(lark.marker, prompt.wrappers))
            answer = f"{f'{wrapper}? ' * _MOST_WRAPPERS}{answer}"
        start = _after_thinking(lark, answer, thinking, may_think)
        shape = replace(shape, grammar=lark.source(start), prefill=prompt.prefill.lstrip())
    elif dialect:
        grammar = lark.source(dialect.rest(lark, tools))
        shape = replace(shape, grammar=grammar, trigger=dialect.trigger(tools))
    return shape, notices


def _after_thinking(lark: Lark, answer: str, thinking: Thinking | None, may_think: bool) -> str:
    if thinking and thinking.begun:
        return f"{lark.up_to(thinking.end)} {_GAP} {answer}"
    if thinking and may_think:
        return f"({lark.marker(thinking.start)} {lark.up_to(thinking.end)} {_GAP})? {answer}"
    return answer
