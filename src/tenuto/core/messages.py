"""The messages of a conversation. They are checked once, when they are made."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from types import MappingProxyType
from typing import Any, TypeAlias

from tenuto.core.errors import SettingsError, concerning

_ROLE_ALIASES = {"human": "user", "ai": "assistant"}
_SUBSTANCE = {"content", "tool_calls", "function_call", "refusal", "tool_call_id"}
_SUBSTANCE |= {"thinking", "reasoning", "reasoning_content"}
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "file", "input_file")
_UNSEEN = "[An image, sound or file was left out here, since this model reads only text.]"
_MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class Message:
    """Any role is allowed. `extra` holds further fields for the template, such as `name`."""

    role: str
    content: str
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.role, str) or not self.role.strip():
            raise SettingsError(f"A message needs a role such as 'user', not {self.role!r:.80}.")
        if not isinstance(self.content, str):
            raise SettingsError(f"A message's content must be text, not {self.content!r:.80}.")
        object.__setattr__(self, "role", valid_text(_ROLE_ALIASES.get(self.role, self.role)))
        object.__setattr__(self, "content", valid_text(self.content))
        object.__setattr__(self, "extra", MappingProxyType(json_value(self.extra, "A message")))

    @property
    def can_be_continued(self) -> bool:
        """Whether, as a conversation's last message, it is the start of the answer."""
        return self.role == "assistant" and not self.extra.get("tool_calls")

    def as_dict(self) -> dict[str, Any]:
        """The form that templates see, and that `parse_messages` reads."""
        return {**self.extra, "role": self.role, "content": self.content}


Conversation: TypeAlias = tuple[Message, ...]
Messages: TypeAlias = str | Iterable[Message | Mapping[str, Any]]


def is_system(message: Message) -> bool:
    return message.role in ("system", "developer")


@concerning("messages")
def parse_messages(messages: Messages) -> Conversation:
    """A conversation from a list of messages, or from one string, which is the user's."""
    if isinstance(messages, str):
        return (Message("user", messages),)
    if isinstance(messages, Mapping | bytes) or not isinstance(messages, Iterable):
        raise SettingsError(f"messages must be a string or a list, not {messages!r:.80}.")
    parsed = tuple(map(_parse_message, messages))
    if not parsed:
        raise SettingsError("There are no messages. Give at least one.")
    return parsed


def valid_text(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, which bad JSON or a wrong locale can leave."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def json_value(value: object, owner: str, depth: int = 0) -> Any:
    """A deep copy of `value` that holds only JSON's types and valid text."""
    if depth > _MAX_DEPTH:
        raise SettingsError(f"{owner} is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
    match value:
        case None | bool() | int() | float():
            return value
        case str():
            return valid_text(value)
        case Mapping():
            return {valid_text(str(k)): json_value(v, owner, depth + 1) for k, v in value.items()}
        case list() | tuple():
            return [json_value(item, owner, depth + 1) for item in value]
        case _ if is_dataclass(value) and not isinstance(value, type):  # a result's `ToolCall`
            return json_value(asdict(value), owner, depth)
    raise SettingsError(f"{owner} can hold text, numbers, lists and dicts, not {value!r:.80}.")


def _parse_message(message: object) -> Message:
    if isinstance(message, Message):
        return message
    if not (isinstance(message, Mapping) and (message.keys() & _SUBSTANCE or _is_silent(message))):
        raise SettingsError(f"A message is a dict with a role and content, not {message!r:.80}.")
    extra = dict(message)
    role, content, images = (extra.pop(key, None) for key in ("role", "content", "images"))
    if role in ("tool", "function"):  # the second is OpenAI's former name
        return Message("tool", _result_text(content) + _UNSEEN * bool(images), extra)
    if images:
        raise _only_text("images")
    if call := extra.pop("function_call", None):
        extra["tool_calls"] = extra.get("tool_calls") or [call]
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(part) for part in content if not _is_repeated(part, extra))
    if not content and isinstance(extra.get("refusal"), str):
        content = extra.pop("refusal")
    return Message(role, "" if content is None else content, extra)


def _is_silent(message: Mapping[str, Any]) -> bool:
    """Clients leave out the content of an answer that had no text."""
    return message.get("role") == "assistant" and message.keys() <= {"role", "name"}


def _result_text(content: object) -> str:
    """Whatever a tool has returned, the conversation must be able to go on."""
    match content:
        case None:
            return ""
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": kind} if kind in _MEDIA_PARTS:
            return _UNSEEN
        case [_, *_] if all(_kind(part) or isinstance(part, str) for part in content):
            return "\n".join(map(_result_text, content))
    return json.dumps(json_value(content, "A tool's result"), ensure_ascii=False)


def _is_repeated(part: object, fields: Mapping[str, Any]) -> bool:
    """LangChain keeps another provider's thinking and calls among the parts of an answer."""
    is_call = _kind(part) in ("tool_use", "tool_call", "function_call")
    return _kind(part) in _THINKING_PARTS or (is_call and bool(fields.get("tool_calls")))


def _kind(part: object) -> object:
    return part.get("type") if isinstance(part, Mapping) else None


def _part_text(part: object) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise _only_text(f"a part of type {kind!r:.40}")
    raise SettingsError(f"A content part is {{'type': 'text', 'text': ...}}, not {part!r:.80}.")


def _only_text(found: str) -> SettingsError:
    return SettingsError(f"A message holds {found}, but Tenuto reads only text. Send text alone.")
