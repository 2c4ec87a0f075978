"""From a conversation, or from raw text, to the tokens that a model reads."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from typing import Any

from tenuto.core import checks
from tenuto.core.errors import ContextOverflowError, SettingsError, TemplateError
from tenuto.core.images import check_amount
from tenuto.core.messages import Conversation, Message, is_system, json_value, valid_text
from tenuto.core.sequence import Thinking
from tenuto.core.sharing import common_prefix
from tenuto.core.vocabulary import Vocabulary
from tenuto.text.dialects.dialect import Dialect, write_json
from tenuto.text.history import ToolStyle, tool_styles, uses_tools
from tenuto.text.images import ImageTags, ImageTokens, image_mark
from tenuto.text.markers import Markers
from tenuto.text.markup import EFFORTS, markup_of, thinking_variables
from tenuto.text.template import RefusalError, Template
from tenuto.text.tools import ToolOffer
from tenuto.text.truncation import PromptBudget, prompt_budget, recent_turns

# Digits, because no filter that a template applies to a message changes them.
_END_OF_MESSAGE = "80417593620481735926"
_PLACEHOLDER = "5926{:09}7358041"
_PLACEHOLDERS = re.compile("5926[0-9]{9}7358041")

_CHARS_PER_TOKEN = 8  # up to so many for each token of the context, an exact count is cheap
_PIECE_CHARS = 4096
_CALL_TOKENS = 4  # no template writes a call in fewer
_CUT_TOKENS = 8  # more than a cut adds, be it in the middle of a word


@dataclass(frozen=True, slots=True)
class Prompt:
    """`messages` are those that were kept, as they were given."""

    tokens: tuple[int, ...]
    messages: tuple[Message, ...]
    truncated_messages: int = 0
    notices: tuple[str, ...] = ()
    dialect: Dialect | None = None  # in which it offers tools
    thinking: Thinking | None = None  # that may follow it
    wrappers: tuple[str, ...] = ()  # that the answer may have around its parts
    prefill: str = ""  # the start of the answer, with which it ends
    system_tokens: int = 0  # how many come before the first word that is not the system's
    is_open: bool = False  # the answer continues the last message
    follows_tokens: bool = False  # it starts with token ids that `messages` do not hold
    lasting_tokens: int | None = None  # the next prompt is sure to differ after so many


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
    image_tokens: ImageTokens | None = None,
) -> Prompt:
    """The prompt for the next answer, shorter than `context`.

    Unless `continue_final_message` says otherwise, a last message of the assistant is left open.
    """
    kept = tuple(messages)
    if continue_final_message is None:
        continue_final_message = kept[-1].can_be_continued
    kwargs = template_kwargs or {}
    if not isinstance(kwargs, Mapping) or "messages" in kwargs:
        raise SettingsError("chat_template_kwargs must be a dict, without the key 'messages'.")
    if template.for_tools and (offer or uses_tools(kept)):
        template = template.for_tools
    thinking = _ThinkingRequest(think, template)
    kwargs = json_value(kwargs, "chat_template_kwargs") | thinking.variables
    size, markers = SizeCheck(vocabulary, context), Markers(vocabulary)
    images = ImageTags(kept, image_tokens)
    if image_tokens and (given := [image for message in kept for image in message.images]):
        check_amount(given)
    renderer = partial(
        _Renderer, template, vocabulary, size, markers, images, kwargs, offer, thinking
    )
    write = cache(renderer(leave_open=continue_final_message).write)
    if truncate:
        kept = recent_turns(kept, prompt_budget(context, max_tokens), partial(_length, write))
    prompt = replace(write(kept), is_open=continue_final_message)
    if len(prompt.tokens) >= context:
        raise ContextOverflowError(len(prompt.tokens), context)
    if prompt.tokens[-1] < 0:
        raise SettingsError("A prompt cannot end with an image. Put some text after it.")
    with suppress(TemplateError):
        opening = (*takewhile(is_system, kept), Message("user", ""))
        tokens = renderer(leave_open=True).write(opening).tokens
        prompt = replace(prompt, system_tokens=common_prefix(list(tokens), list(prompt.tokens)))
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
    text: str, vocabulary: Vocabulary, context: int = checks.INT32_MAX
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


class SizeCheck:
    """Refuses a request's text that is far too long, without tokenizing all of it.

    Tokenizing takes about a second and 100 MB for each megabyte. Here a long text is counted piece
    by piece, and only until the context is full. A piece that it has seen before costs nothing.
    """

    def __init__(self, vocabulary: Vocabulary, context: int) -> None:
        self._vocabulary, self._context = vocabulary, context
        self._counts: dict[str, int] = {}

    def check(self, texts: Sequence[str], calls: int = 0) -> None:
        """Raises if a prompt with all of `texts`, or so many tool calls, is sure not to fit."""
        if (at_least := _CALL_TOKENS * calls) >= self._context:
            raise ContextOverflowError(at_least, self._context, at_least=True)
        if sum(map(len, texts)) <= _CHARS_PER_TOKEN * self._context:
            return
        at_least = 0
        for text in texts:
            for start in range(0, len(text), _PIECE_CHARS):
                at_least += self._count(text[start : start + _PIECE_CHARS])
                if at_least >= self._context:
                    raise ContextOverflowError(at_least, self._context, at_least=True)

    def _count(self, piece: str) -> int:
        if piece not in self._counts:
            tokens = self._vocabulary.encode(valid_text(piece), markers=True)
            self._counts[piece] = max(0, len(tokens) - _CUT_TOKENS)
        return self._counts[piece]


class _ThinkingRequest:
    """Turns a template's thinking on or off, and finds whether a prompt ends inside it."""

    def __init__(self, wanted: bool | str | None, template: Template) -> None:
        """If `wanted` is None, the model decides."""
        if not (isinstance(wanted, bool | None) or wanted in EFFORTS):
            raise checks.invalid("think", wanted, f"true, false or one of {', '.join(EFFORTS)}")
        self.wanted, self.tags = wanted, markup_of(template).thinking
        self._wrappers = markup_of(template).wrappers  # an end tag among them ends any message
        if wanted and not self.tags:
            raise SettingsError(
                "think cannot be used: this model does not support thinking, since its chat "
                "template has no thinking tags that Tenuto reads. Leave it out, or set it to false."
            )
        self.variables = {} if wanted is None else thinking_variables(template, wanted)

    def closing(self, prompt: str) -> str:
        """What ends the thinking that a template opens although none is wanted."""
        if self.wanted is False and self.tags and prompt.rstrip().endswith(self.tags[0]):
            return f"\n{self.tags[1]}\n\n"
        return ""

    def without_thinking(self, content: str) -> str:
        """What is left of a message when the template has dropped the thinking in it."""
        return content.rpartition(self.tags[1])[2] if self.tags else content

    def after(self, prompt: str, prefill: str) -> tuple[Thinking | None, str]:
        """The thinking that may follow `prompt`, and how much of the answer `prefill` holds."""
        if not self.tags:
            return None, prefill
        start, end = self.tags
        if end in prefill:
            return None, prefill.partition(end)[2]
        if prefill.lstrip().startswith(start) or prompt.rstrip().endswith(start):
            return Thinking(start, end, begun=True), ""
        if prefill.strip() or (prompt.rstrip().endswith(end) and end not in self._wrappers):
            return None, prefill
        return Thinking(start, end, begun=False), ""


@dataclass(frozen=True)
class _Renderer:
    """Turns conversations into prompts, all with the same template and options."""

    template: Template
    vocabulary: Vocabulary
    size: SizeCheck
    markers: Markers
    images: ImageTags
    kwargs: Mapping[str, Any]  # further variables for the template
    offer: ToolOffer | None
    think: _ThinkingRequest
    leave_open: bool  # the answer continues the last message

    def write(self, messages: Conversation) -> Prompt:
        """The prompt of the first style and arrangement that the template renders in full."""
        tools = map(write_json, self.offer.tools) if self.offer else ()
        texts = [*(self.think.without_thinking(message.content) for message in messages), *tools]
        calls = (message.extra.get("tool_calls") for message in messages)
        self.size.check(texts, sum(len(made) for made in calls if isinstance(made, list)))
        shown, refusals = tuple(map(self.images.put_in, messages)), []
        for style in self._styles(shown, has_images=any(message.images for message in messages)):
            for arranged, notices in style.arrangements(shown, self.offer):
                try:
                    return replace(self._write(arranged, style), messages=messages, notices=notices)
                except RefusalError as error:
                    refusals.append((not style.in_parts, error))
        raise max(reversed(refusals), key=lambda refusal: refusal[0])[1]

    def _styles(self, messages: Conversation, *, has_images: bool) -> Iterator[ToolStyle]:
        """A template that knows images may lay them out in its own way, or read only parts."""
        styles = tool_styles(markup_of(self.template), messages, self.offer)
        if has_images and image_mark(self.template):
            yield replace(styles[0], in_parts="images")
        yield from styles
        if image_mark(self.template) is not None:
            yield from (replace(style, in_parts="all") for style in styles)

    def _write(self, messages: Conversation, style: ToolStyle) -> Prompt:
        render = self._render_open if self.leave_open else self._render
        self.size.check([text := render(messages, style)])  # with calls, and any other field
        tagged_text = render(messages, style, tagged=True)
        self._check_nothing_is_lost(messages, style)
        given = (tag for message in messages for tag in self.images.found_in(message.content))
        if sorted(given) != sorted(self.images.found_in(text)):
            raise self.template.refusal("leaves out or repeats an image")
        closing = "" if self.leave_open else self.think.closing(text)
        written = messages[-1].content if self.leave_open else ""
        thinking, prefill = self.think.after(text + closing, written)
        tokens = self._encode(text + closing, tagged_text + closing)
        dialect = style.dialect.before_any([*map(self._spelled, self.vocabulary.end_tokens)])
        wrappers = markup_of(self.template).wrappers
        return Prompt(
            tokens, messages, dialect=dialect, thinking=thinking, wrappers=wrappers, prefill=prefill
        )

    def _render(self, messages: Conversation, style: ToolStyle, *, tagged: bool = False) -> str:
        given = {**self.kwargs, "messages": [message.as_dict() for message in messages]}
        if self.offer and not style.foreign:
            given["tools"] = given["xml_tools"] = list(self.offer.tools)  # SmolLM3's name for them
        if tagged:
            given = self.markers.tagged(given)
        given["messages"] = list(map(style.finish, given["messages"]))
        for message in given["messages"] if style.in_parts else ():
            content = message["content"]
            if content is not None and (style.in_parts == "all" or self.images.found_in(content)):
                message["content"] = list(self.images.as_parts(content))
        defaults: dict[str, Any] = {
            "bos_token": self._spelled(self.vocabulary.bos),
            "eos_token": self._spelled(self.vocabulary.eos),
            "add_generation_prompt": not self.leave_open,
            **dict.fromkeys(("tools", "documents"), [] if style.padded else None),
        }
        text = self.template.render(defaults | given)
        mark = image_mark(self.template) if style.in_parts else ""
        if (unmarked := self.images.without_marks(text, mark) if mark else text) is None:
            raise self.template.refusal("moves an image")
        return unmarked

    def _spelled(self, token: int | None) -> str:
        return "" if token is None else self.vocabulary.spelling(token)

    def _render_open(
        self, messages: Conversation, style: ToolStyle, *, tagged: bool = False
    ) -> str:
        """The text up to the last message's last character."""
        *earlier, last = messages
        marked = replace(last, content=f"{last.content}{_END_OF_MESSAGE} ")
        closed = self._render((*earlier, marked), style, tagged=tagged)
        text, found, closing = closed.rpartition(_END_OF_MESSAGE)
        if not found:
            raise self.template.refusal(f"cannot continue a last message of {last.role!r:.60}")
        return text if closing.startswith(" ") else text.rstrip()  # the template trims messages

    def _check_nothing_is_lost(self, messages: Conversation, style: ToolStyle) -> None:
        """A template may rewrite a message, so this renders placeholders and looks for those."""
        expected: dict[str, str] = {}
        stand_ins = tuple(_with_placeholders(message, expected) for message in messages)
        try:
            text = self._render(stand_ins, style)
        except RefusalError:  # it wants content of a certain form, and it accepted the real one
            return
        offered = (
            self.offer.schemas if self.offer and not (style.foreign or style.describes) else ()
        )
        found = set(_PLACEHOLDERS.findall(text))
        lost = [what for placeholder, what in expected.items() if placeholder not in found]
        lost += ["a tool" for name in offered if name.isascii() and name not in text]
        if lost:
            raise self.template.refusal(f"leaves out {lost[0]}")

    def _encode(self, text: str, tagged_text: str) -> tuple[int, ...]:
        if (bos := self._spelled(self.vocabulary.bos)) and text.lstrip().startswith(bos):
            text, tagged_text = text.lstrip(), tagged_text.lstrip()
        encoded = self.images.encode(text, tagged_text, self.markers.encode)
        if tokens := _with_bos(encoded, self.vocabulary):
            return tokens
        raise self.template.refusal("wrote nothing")


def _length(write: Callable[[Conversation], Prompt], messages: Conversation) -> int:
    try:
        return len(write(messages).tokens)
    except ContextOverflowError as error:
        return error.prompt_tokens


def _with_placeholders(message: Message, expected: dict[str, str]) -> Message:
    """Replaces a message's texts by placeholders. `expected` gets a description of each."""

    def new(what: str) -> str:
        text = _PLACEHOLDER.format(len(expected))
        expected[text] = what
        return text

    if calls := message.extra.get("tool_calls"):
        calls = [_renamed(call, new("a tool call")) for call in calls]
        message = replace(message, extra={**message.extra, "tool_calls": calls})
    if message.content.strip():
        message = replace(message, content=new(f"a message with the role {message.role!r:.60}"))
    return message


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    """Kimi's template shows only a call's id, which has the name in it."""
    call_id = call["id"].replace(f".{call['function']['name']}:", f".{name}:")
    return call | {"id": call_id, "function": call["function"] | {"name": name}}


def _with_bos(tokens: list[int], vocabulary: Vocabulary) -> tuple[int, ...]:
    """Starts with one BOS if the tokenizer or the text asks for any."""
    bos = vocabulary.bos
    leading = next((index for index, token in enumerate(tokens) if token != bos), len(tokens))
    if bos is not None and (leading or vocabulary.wants_bos):
        return (bos, *tokens[leading:])
    return tuple(tokens)
