"""Rearranges a conversation and its tools, losing no text, so that a template renders it all."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import Any, Literal

from tenuto.core.errors import SettingsError, TemplateError
from tenuto.core.messages import THINKING_KEYS, Conversation, Message, is_system
from tenuto.text.dialects import DIALECTS
from tenuto.text.dialects.dialect import Call, Dialect, read_json, write_json
from tenuto.text.markup import Markup
from tenuto.text.tools import ToolOffer

_TOOL_KEYS = ("tool_calls", "tool_call_id", "tool_name")
_FOREIGN = (
    "The chat template has no tools, so they and their calls are "
    "written into the messages in the Hermes format. The model may not be trained for that."
)
_INSTRUCTIONS = """\
You can call these tools:
<tools>
{}
</tools>

To call one, write {}"""
_HERMES_CALL = """its name and its arguments as JSON between these tags:
<tool_call>
{"name": <the tool's name>, "arguments": <an object>}
</tool_call>"""
_EXAMPLE = "\0a call of this form:"  # which `finish` adds, since its markers must be real
# A model that was not trained on results repeats its call for ever if they come in tags, or if this
# sentence mentions calling again.
_AFTER_RESULTS = "\nIf that is enough, answer me now in plain words."


@dataclass(frozen=True, slots=True)
class ToolStyle:
    """Which parts of tool use the template renders, and which Tenuto writes into messages."""

    dialect: Dialect
    describes: bool = False  # we write the offer, with an example of a call
    apart: bool = False  # each earlier call gets a message of its own, followed by its result
    as_sent: bool = False  # earlier calls are as OpenAI's API has them: arguments are JSON text
    inline: bool = False  # we write earlier calls into their messages' content
    foreign: bool = False  # we also write the offer, and make the results the user's
    padded: bool = False  # what is absent is there, but empty: some templates never check
    in_parts: Literal["", "images", "all"] = ""  # the messages whose content is a list

    def arrangements(
        self, messages: Conversation, offer: ToolOffer | None
    ) -> Iterator[tuple[Conversation, tuple[str, ...]]]:
        """The conversation in this style, then ever more merged, each with its notices."""
        messages, notices = tuple(_normalized(messages, self.dialect)), (_FOREIGN,) * self.foreign
        if self.foreign:
            messages = tuple(_results_from_user(messages))
        if offer and (self.foreign or self.describes):
            messages = _with_instructions(
                messages, offer, _HERMES_CALL if self.foreign else _EXAMPLE
            )
        if self.apart:
            messages = tuple(_one_call_at_a_time(messages))
        yield messages, notices
        for merge, notice in (
            (_one_system_message, "the system messages were joined into one, at the start"),
            (_alternating, "neighbouring messages with the same role were joined"),
            (_no_system_message, "the system message was put before the user's first words"),
        ):
            if (merged := merge(messages)) != messages:
                messages, notices = merged, (*notices, f"To suit the chat template, {notice}.")
                yield messages, notices

    def finish(self, message: dict[str, Any]) -> dict[str, Any]:
        """Comes after users' text has been tagged, so the markers written here are real."""
        if self.describes and _EXAMPLE in message["content"]:
            example = self.dialect.write([Call("tool_name", {"argument": "value"})])
            before, _, after = message["content"].rpartition(_EXAMPLE)
            message = message | {"content": f"{before}{_EXAMPLE[1:]}\n{example}{after}"}
        if self.padded and message["role"] == "assistant":
            message = {"reasoning_content": ""} | message
        if self.as_sent and (made := message.get("tool_calls")):
            sent = [call | {"function": _as_sent(call["function"])} for call in made]
            return message | {"content": message["content"] or None, "tool_calls": sent}
        if not (self.inline and message.get("tool_calls")):
            return message
        rest = dict(message)
        calls = [Call(**call["function"]) for call in rest.pop("tool_calls")]
        parts = (message["content"], self.dialect.write(calls))
        return rest | {"content": "\n".join(filter(None, parts))}


def _as_sent(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": write_json(function["arguments"])}


def uses_tools(messages: Conversation) -> bool:
    return any(message.role == "tool" or message.extra.get("tool_calls") for message in messages)


def tool_styles(markup: Markup, messages: Conversation, offer: ToolOffer | None) -> list[ToolStyle]:
    """The styles to try, the one closest to the model's training first.

    A model that was trained on one markup is never given another.
    """
    hermes, used = DIALECTS["hermes"], uses_tools(messages)
    if markup.dialect:
        native = ToolStyle(markup.dialect, describes=not markup.lists_tools)
        apart = replace(native, apart=True)
        others = [apart, replace(apart, as_sent=True), replace(native, inline=True)]
        styles = [native, *others] if used else [native]
    elif markup.knows_tools and offer:
        raise TemplateError(
            "This model's chat template writes tool calls in a form that Tenuto cannot read. Leave "
            "the tools out, or give another template with --template, or template=."
        )
    else:
        styles = [ToolStyle(hermes)] * (not offer)
        styles += [ToolStyle(hermes, inline=True, foreign=True)] * bool(offer or used)
    return [replace(style, padded=padded) for style in styles for padded in (False, True)]


def _normalized(messages: Conversation, dialect: Dialect) -> Iterator[Message]:
    """OpenAI's results have an id and Ollama's a name. Templates read either, so each gets both."""
    unanswered, ids, numbers = _Unanswered([]), dict[str, str](), count()
    for index, message in enumerate(messages):
        given = {key: value for key, value in message.extra.items() if value is not None}
        extra = {k: v for k, v in given.items() if k not in THINKING_KEYS + _TOOL_KEYS}
        if thinking := next(filter(None, map(given.get, THINKING_KEYS)), None):
            extra |= dict.fromkeys(THINKING_KEYS, thinking)
        if calls := given.get("tool_calls"):
            parsed = [
                _parse_call(call, f"call_{index}_{place}")
                for place, call in enumerate(calls if isinstance(calls, list) else [calls])
            ]
            unanswered = _Unanswered(parsed)
            ids = {own: dialect.template_id(own, call.name, next(numbers)) for own, call in parsed}
            extra["tool_calls"] = [
                {"id": ids[call_id], "type": "function", "function": call._asdict()}
                for call_id, call in parsed
            ]
        if message.role == "tool":
            call_id, name = unanswered.answered_by(given)
            extra |= {
                "tool_call_id": ids.get(call_id) or dialect.template_id(call_id, name, 0),
                "name": name,
            }
        yield replace(message, extra=extra) if message.extra or extra else message


def _parse_call(call: Any, default_id: str) -> tuple[str, Call]:
    """Lenient: a client sends back whatever a model wrote, and an error would end its chat."""
    if not isinstance(call, dict):
        raise SettingsError(f"A tool call needs a function with a name, not {call!r:.80}.")
    function = next(
        (call[key] for key in ("function", "custom") if isinstance(call.get(key), dict)), call
    )
    arguments: object = next(filter(None, map(function.get, ("arguments", "args", "input"))), {})
    name = str(function.get("name") or "unknown")
    return str(call.get("id") or default_id), Call(name, _as_object(arguments))


def _as_object(arguments: Any) -> dict[str, Any]:
    """What is no object, such as JSON that was cut off, becomes an object's one value."""
    value = arguments
    with suppress(ValueError):
        while isinstance(value, str):  # some clients encode it twice
            decoded, end = read_json(value.strip() or "{}")
            if value.strip()[end:]:
                break
            value = decoded
    return value if isinstance(value, dict) else {"input": arguments} if value else {}


class _Unanswered:
    """The calls of one message that have no result yet."""

    def __init__(self, calls: list[tuple[str, Call]]) -> None:
        self._names = {call_id: call.name for call_id, call in calls}
        self._ids: dict[str, deque[str]] = defaultdict(deque)  # by name, and under "" all of them
        for call_id, name in self._names.items():
            self._ids[name].append(call_id)
            self._ids[""].append(call_id)

    def answered_by(self, result: Mapping[str, Any]) -> tuple[str, str]:
        """The id and the name of the call that a result belongs to."""
        name = str(result.get("tool_name") or result.get("name") or "")
        ids = self._ids[name]
        while ids and ids[0] not in self._names:
            ids.popleft()
        call_id = str(result.get("tool_call_id") or next(iter(ids), ""))
        return call_id, self._names.pop(call_id, name)


def _one_call_at_a_time(messages: Conversation) -> Iterator[Message]:
    """For templates that show only a message's first call, or not its text beside one."""
    waiting: dict[str, Message] = {}  # calls, by id, until their results come
    for message in messages:
        if call := waiting.pop(message.extra.get("tool_call_id", ""), None):
            yield call
        elif message.role != "tool":
            yield from waiting.values()
            waiting = {}
        if not (calls := message.extra.get("tool_calls")):
            yield message
            continue
        if message.content.strip():
            yield Message(message.role, message.content)
        for index, one in enumerate(calls):
            extra = {} if index else message.extra
            waiting[one["id"]] = Message(message.role, "", {**extra, "tool_calls": [one]})
    yield from waiting.values()


def _results_from_user(messages: Conversation) -> Iterator[Message]:
    for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results:
            results = (
                f"The tool {r.extra['name']}".rstrip() + f" returned: {r.content}" for r in group
            )
            yield Message("user", "\n".join((*results, _AFTER_RESULTS)))
        else:
            yield from group


def _with_instructions(messages: Conversation, offer: ToolOffer, form: str) -> Conversation:
    text = _INSTRUCTIONS.format("\n".join(map(write_json, offer.tools)), form)
    first, *rest = messages
    if is_system(first):
        return (replace(first, content=f"{first.content}\n\n{text}"), *rest)
    return (Message("system", text), *messages)


def _one_system_message(messages: Conversation) -> Conversation:
    system = [message for message in messages if is_system(message)]
    others = tuple(message for message in messages if not is_system(message))
    return (_joined("system", system), *others) if system else others


def _alternating(messages: Conversation) -> Conversation:
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        joinable = role in ("user", "assistant") and not any(message.extra for message in run)
        merged += [_joined(role, run)] if joinable else run
    return tuple(merged)


def _no_system_message(messages: Conversation) -> Conversation:
    if not is_system(messages[0]):
        return messages
    joined = 2 if messages[1:] and messages[1].role == "user" else 1
    return (_joined("user", messages[:joined]), *messages[joined:])


def _joined(role: str, messages: Sequence[Message]) -> Message:
    content = "\n\n".join(message.content for message in messages if message.content)
    return replace(messages[-1], role=role, content=content)
