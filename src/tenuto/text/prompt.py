"""From a conversation, or from raw text, to the tokens that a model reads."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from typing import Any

from tenuto.core.checks import INT32_MAX
from tenuto.core.errors import ContextOverflowError, SettingsError, TemplateError
from tenuto.core.messages import Message, json_value, valid_text
from tenuto.core.sequence import Thinking
from tenuto.core.sharing import common_prefix
from tenuto.core.vocabulary import Vocabulary
from tenuto.text.dialects import Dialect
from tenuto.text.dialects.syntax import write_json
from tenuto.text.history import Style, styles
from tenuto.text.markers import Markers
from tenuto.text.merging import Conversation, arrangements, is_system
from tenuto.text.size import SizeCheck
from tenuto.text.template import RefusalError, Template
from tenuto.text.thinking import Think
from tenuto.text.tools import ToolOffer
from tenuto.text.truncation import PromptBudget, prompt_budget, recent_turns

# Digits, because no filter that a template applies to a message changes them.
_END_OF_MESSAGE = "80417593620481735926"
_STAND_IN = "5926{:09}7358041"
_STAND_INS = re.compile("5926[0-9]{9}7358041")


@dataclass(frozen=True, slots=True)
class Prompt:
    """`messages` are those that were kept, as they were given."""

    tokens: tuple[int, ...]
    messages: tuple[Message, ...]
    truncated_messages: int = 0
    notices: tuple[str, ...] = ()
    dialect: Dialect | None = None  # in which it offers tools
    thinking: Thinking | None = None  # that may follow it
    prefill: str = ""  # the start of the answer, with which it ends
    system_tokens: int = 0  # how many come before the first word that is not the system's
    is_open: bool = False  # the answer continues the last message
    follows_tokens: bool = False  # it starts with token ids that `messages` do not hold


def chat_prompt(
    messages: Sequence[Message],
    template: Template,
    vocabulary: Vocabulary,
    *,
    context: int,
    max_tokens: int | None = None,
    truncate: bool = True,
    continue_final_message: bool | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    offer: ToolOffer | None = None,
    think: bool | str | None = None,
) -> Prompt:
    """The prompt for the next answer, shorter than `context`.

    Unless `continue_final_message` says otherwise, a last message of the assistant is left open.
    """
    kept = tuple(messages)
    if continue_final_message is None:
        continue_final_message = kept[-1].can_be_continued
    size = SizeCheck(vocabulary, context)
    writer = partial(_Writer, template, vocabulary, size, template_kwargs or {}, offer, think)
    write = cache(writer(leave_open=continue_final_message).write)
    if truncate:
        kept = recent_turns(kept, prompt_budget(context, max_tokens), partial(_length, write))
    prompt = replace(write(kept), is_open=continue_final_message)
    if len(prompt.tokens) >= context:
        raise ContextOverflowError(len(prompt.tokens), context)
    with suppress(TemplateError):
        opening = writer(leave_open=True).write((*takewhile(is_system, kept), Message("user", "")))
        shared = common_prefix(list(opening.tokens), list(prompt.tokens))
        prompt = replace(prompt, system_tokens=shared)
    if dropped := len(messages) - len(kept):
        oldest = "message was" if dropped == 1 else f"{dropped} messages were"
        notice = f"The context of {context} tokens is full, so the oldest {oldest} left out."
        return replace(prompt, truncated_messages=dropped, notices=(*prompt.notices, notice))
    return prompt


def following(
    earlier: tuple[int, ...],
    prompt: Prompt,
    start: tuple[int, ...],
    context: int,
    budget: PromptBudget | None,
) -> Prompt:
    """`prompt` after `earlier` tokens, of which the older are left out beyond a `budget`.

    `start` is what every prompt of this model starts with, and is not repeated.
    """
    own = prompt.tokens[len(start) :]
    if budget is not None and len(earlier) + len(own) > budget.limit:
        kept = max(0, budget.target - len(prompt.tokens)) // 2  # room for more turns before a cut
        earlier = (*start, *earlier[len(earlier) - kept :])
        notice = f"The context of {context} tokens is full, so its start was left out."
        prompt = replace(prompt, notices=(*prompt.notices, notice), truncated_messages=1)
    if len(earlier) + len(own) >= context:
        raise ContextOverflowError(len(earlier) + len(own), context)
    return replace(prompt, tokens=earlier + own, system_tokens=0, follows_tokens=True)


def completion_prompt(
    text: str, vocabulary: Vocabulary, context: int = INT32_MAX
) -> tuple[int, ...]:
    """The tokens of a raw prompt, in which markers are markers."""
    if not isinstance(text, str):
        raise SettingsError(f"The prompt must be text, not {text!r:.80}.")
    SizeCheck(vocabulary, context).check([text])
    if tokens := _with_bos(vocabulary.encode(valid_text(text), markers=True), vocabulary):
        return tokens
    if vocabulary.bos is None:
        raise SettingsError("The prompt is empty, and this model needs some text to continue.")
    return (vocabulary.bos,)


class _Writer:
    """Turns conversations into prompts, all with the same template and options."""

    def __init__(
        self,
        template: Template,
        vocabulary: Vocabulary,
        size: SizeCheck,
        kwargs: Mapping[str, Any],
        offer: ToolOffer | None,
        think: bool | str | None,
        *,
        leave_open: bool,
    ) -> None:
        if not isinstance(kwargs, Mapping) or "messages" in kwargs:
            raise SettingsError("chat_template_kwargs must be a dict, without the key 'messages'.")
        self._template = template
        self._vocabulary = vocabulary
        self._size = size
        self._leave_open = leave_open
        self._offer = offer
        self._think = Think.parse(think, template.source)
        self._markers = Markers(vocabulary)
        self._bos = "" if vocabulary.bos is None else vocabulary.spelling(vocabulary.bos)
        self._variables = {
            "bos_token": self._bos,
            "eos_token": "" if vocabulary.eos is None else vocabulary.spelling(vocabulary.eos),
            "add_generation_prompt": not leave_open,
        }
        self._kwargs = json_value(kwargs, "chat_template_kwargs") | self._think.variables

    def write(self, messages: Conversation) -> Prompt:
        """The prompt of the first style and arrangement that the template renders in full."""
        tools = map(write_json, self._offer.tools) if self._offer else ()
        texts = [*(self._think.lasting(message.content) for message in messages), *tools]
        calls = (message.extra.get("tool_calls") for message in messages)
        self._size.check(texts, sum(len(made) for made in calls if isinstance(made, list)))
        for style in styles(self._template.source, messages, self._offer):
            for arranged, notices in arrangements(style.arrange(messages, self._offer)):
                try:
                    prompt = self._write(arranged, style)
                except RefusalError as error:
                    refusal = error
                else:
                    return replace(prompt, messages=messages, notices=style.notices + notices)
        raise refusal

    def _write(self, messages: Conversation, style: Style) -> Prompt:
        render = self._render_open if self._leave_open else self._render
        self._size.check([text := render(messages, style)])  # with calls, and any other field
        tagged_text = render(messages, style, tagged=True)
        self._check_nothing_is_lost(messages, style)
        closing = "" if self._leave_open else self._think.closing(text)
        written = messages[-1].content if self._leave_open else ""
        thinking, prefill = self._think.after(text + closing, written)
        tokens = self._encode(text + closing, tagged_text + closing)
        return Prompt(tokens, messages, dialect=style.dialect, thinking=thinking, prefill=prefill)

    def _render(self, messages: Sequence[Message], style: Style, *, tagged: bool = False) -> str:
        given = self._kwargs | {"messages": [message.as_dict() for message in messages]}
        if self._offer and not style.foreign:
            given["tools"] = list(self._offer.tools)
        if tagged:
            given = self._markers.tagged(given)
        given["messages"] = list(map(style.finish, given["messages"]))
        return self._template.render(self._variables | style.variables | given)

    def _render_open(
        self, messages: Sequence[Message], style: Style, *, tagged: bool = False
    ) -> str:
        """The text up to the last message's last character."""
        *earlier, last = messages
        marked = replace(last, content=f"{last.content}{_END_OF_MESSAGE} ")
        closed = self._render([*earlier, marked], style, tagged=tagged)
        text, found, closing = closed.rpartition(_END_OF_MESSAGE)
        if not found:
            raise self._template.refusal(f"cannot continue a last message of {last.role!r:.60}")
        return text if closing.startswith(" ") else text.rstrip()  # the template trims messages

    def _check_nothing_is_lost(self, messages: Conversation, style: Style) -> None:
        """A template may rewrite a message, so look for stand-ins, not for the messages' text."""
        expected: dict[str, str] = {}
        try:
            text = self._render([_stand_in(message, expected) for message in messages], style)
        except RefusalError:  # it wants content of a certain form, and it accepted the real one
            return
        offered = self._offer.schemas if self._offer and not style.foreign else ()
        found = set(_STAND_INS.findall(text))
        lost = [what for stand_in, what in expected.items() if stand_in not in found]
        lost += ["a tool" for name in offered if name.isascii() and name not in text]
        if lost:
            raise self._template.refusal(f"leaves out {lost[0]}")

    def _encode(self, text: str, tagged_text: str) -> tuple[int, ...]:
        if self._bos and text.lstrip().startswith(self._bos):
            text, tagged_text = text.lstrip(), tagged_text.lstrip()
        if tokens := _with_bos(self._markers.encode(text, tagged_text), self._vocabulary):
            return tokens
        raise self._template.refusal("wrote nothing")


def _length(write: Callable[[Conversation], Prompt], messages: Conversation) -> int:
    try:
        return len(write(messages).tokens)
    except ContextOverflowError as error:
        return error.prompt_tokens


def _stand_in(message: Message, expected: dict[str, str]) -> Message:
    """Enters in `expected` what must then be rendered, with what to call it if it is not."""

    def new(what: str) -> str:
        text = _STAND_IN.format(len(expected))
        expected[text] = what
        return text

    if calls := message.extra.get("tool_calls"):
        calls = [c | {"function": c["function"] | {"name": new("a tool call")}} for c in calls]
        message = replace(message, extra={**message.extra, "tool_calls": calls})
    if message.content.strip():
        message = replace(message, content=new(f"a message with the role {message.role!r:.60}"))
    return message


def _with_bos(tokens: list[int], vocabulary: Vocabulary) -> tuple[int, ...]:
    """Starts with one BOS if the tokenizer or the text asks for any."""
    bos = vocabulary.bos
    leading = next((index for index, token in enumerate(tokens) if token != bos), len(tokens))
    if bos is not None and (leading or vocabulary.wants_bos):
        return (bos, *tokens[leading:])
    return tuple(tokens)
