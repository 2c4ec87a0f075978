"""The messages of a conversation. They are checked once, when they are made."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from types import MappingProxyType
from typing import Any, TypeAlias

from tenuto.errors import SettingsError

_ROLE_ALIASES = {"human": "user", "ai": "assistant"}
_SUBSTANCE = {"content", "tool_calls", "thinking", "reasoning", "reasoning_content"}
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


Messages: TypeAlias = str | Iterable[Message | Mapping[str, Any]]


def parse_messages(messages: Messages) -> tuple[Message, ...]:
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
    if not isinstance(message, Mapping) or not message.keys() & _SUBSTANCE:
        raise SettingsError(f"A message is a dict with a role and content, not {message!r:.80}.")
    extra = dict(message)
    if extra.pop("images", None):
        raise _only_text("images")
    role, content = extra.pop("role", None), extra.pop("content", None)
    if isinstance(content, list | tuple):
        content = "\n".join(map(_part_text, content))
    return Message(role, "" if content is None else content, extra)


def _part_text(part: object) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise _only_text(f"a part of type {kind!r:.40}")
    raise SettingsError(f"A content part is {{'type': 'text', 'text': ...}}, not {part!r:.80}.")


def _only_text(found: str) -> SettingsError:
    return SettingsError(f"A message holds {found}, but Tenuto reads only text. Send text alone.")
