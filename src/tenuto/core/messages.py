"""The messages of a conversation. They are checked once, when they are made."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field, is_dataclass
from types import MappingProxyType
from typing import Any, TypeAlias

from tenuto.core.errors import SettingsError, concerning
from tenuto.core.images import Image

UNSEEN = "[An image, sound or file was left out here, since this model cannot read it.]"
THINKING_KEYS = ("thinking", "reasoning", "reasoning_content")  # clients and templates differ

_ROLE_ALIASES = {"human": "user", "ai": "assistant"}
_SUBSTANCE = {"content", "tool_calls", "function_call", "refusal", "tool_call_id", "images"}
_SUBSTANCE |= set(THINKING_KEYS)
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_MEDIA_PARTS = (*_IMAGE_PARTS, "audio", "input_audio", "file", "input_file", "document")
_MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class Message:
    """Any role is allowed. `extra` holds further fields for the template, such as `name`."""

    role: str
    content: str
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    images: tuple[Image, ...] = ()  # given as paths or bytes

    def __post_init__(self) -> None:
        if not isinstance(self.role, str) or not self.role.strip():
            raise SettingsError(f"A message needs a role such as 'user', not {self.role!r:.80}.")
        if not isinstance(self.content, str):
            raise SettingsError(f"A message's content must be text, not {self.content!r:.80}.")
        object.__setattr__(self, "role", valid_text(_ROLE_ALIASES.get(self.role, self.role)))
        object.__setattr__(self, "content", valid_text(self.content))
        object.__setattr__(self, "extra", MappingProxyType(json_value(self.extra, "A message")))
        images = (Image.of(image, opens_files=True) for image in _listed(self.images))
        object.__setattr__(self, "images", tuple(images))

    @property
    def can_be_continued(self) -> bool:
        """Whether, as a conversation's last message, it is the start of the answer."""
        return self.role == "assistant" and not self.extra.get("tool_calls")

    def as_dict(self) -> dict[str, Any]:
        """The form that templates see, and that `parse_messages` reads."""
        content = list(map(_as_part, self.parts())) if self.images else self.content
        return {**self.extra, "role": self.role, "content": content}

    def parts(self) -> Iterator[str | Image]:
        """Its text and its images, in their order."""
        done = 0
        for image in self.images:
            yield from filter(None, (self.content[done : image.at], image))
            done = max(done, image.at)
        yield from filter(None, [self.content[done:]])


Conversation: TypeAlias = tuple[Message, ...]
Messages: TypeAlias = str | Iterable[Message | Mapping[str, Any]]


def is_system(message: Message) -> bool:
    return message.role in ("system", "developer")


@concerning("messages")
def parse_messages(messages: Messages, *, opens_files: bool = False) -> Conversation:
    """A conversation from a list of messages, or from one string, which is the user's.

    Only with `opens_files` may an image be a path.
    """
    if isinstance(messages, str):
        return (Message("user", messages),)
    if isinstance(messages, Mapping | bytes) or not isinstance(messages, Iterable):
        raise SettingsError(f"messages must be a string or a list, not {messages!r:.80}.")
    parsed = tuple(_parse_message(message, opens_files) for message in messages)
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


def _parse_message(message: object, opens_files: bool) -> Message:
    if isinstance(message, Message):
        return message
    if not (isinstance(message, Mapping) and (message.keys() & _SUBSTANCE or _is_silent(message))):
        raise SettingsError(f"A message is a dict with a role and content, not {message!r:.80}.")
    extra = dict(message)
    role, content, images = (extra.pop(key, None) for key in ("role", "content", "images"))
    parts: list[object] = [_Unread(image) for image in _listed(images)]
    if role in ("tool", "function"):  # the second is OpenAI's former name
        return _joined("tool", [*_result_parts(content), *parts], extra, opens_files)
    if call := extra.pop("function_call", None):
        extra["tool_calls"] = extra.get("tool_calls") or [call]
    if isinstance(content, list | tuple):
        parts += [_part(part) for part in content if not _is_repeated(part, extra)]
    elif content is not None:
        parts.append(content)
    if not any(parts) and isinstance(extra.get("refusal"), str):
        parts = [extra.pop("refusal")]
    return _joined(role, parts, extra, opens_files)


@dataclass(frozen=True, slots=True)
class _Unread:
    """An image, in whatever form it was given."""

    given: object


def _joined(role: Any, parts: list[Any], extra: dict[str, Any], opens_files: bool) -> Message:
    """Texts that follow each other get a line each. Whatever a tool has returned, the
    conversation must be able to go on."""
    texts: list[str] = []
    images, length, after_text = [], 0, False
    for part in parts:
        if isinstance(part, _Unread):
            with suppress(SettingsError) if role == "tool" else nullcontext():
                images.append(
                    Image.of(part.given, length, opens_files=opens_files and role != "tool")
                )
                after_text = False
                continue
            part = UNSEEN
        if not isinstance(part, str):
            return Message(role, part)  # which refuses it
        texts.append("\n" * after_text + valid_text(part))
        length, after_text = length + len(texts[-1]), True
    return Message(role, "".join(texts), extra, tuple(images))


def _listed(images: Any) -> list[Any]:
    return list(images) if isinstance(images, list | tuple) else [images] * bool(images)


def _as_part(part: str | Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.url}}


def _is_silent(message: Mapping[str, Any]) -> bool:
    """Clients leave out the content of an answer that had no text."""
    return message.get("role") == "assistant" and message.keys() <= {"role", "name"}


def _result_parts(content: object) -> list[object]:
    match content:
        case None:
            return []
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return [text]
        case {"type": kind} if kind in _MEDIA_PARTS:
            return [_image(content) if kind in _IMAGE_PARTS else UNSEEN]
        case [_, *_] if all(_kind(part) or isinstance(part, str) for part in content):
            return [one for part in content for one in _result_parts(part)]
    return [json.dumps(json_value(content, "A tool's result"), ensure_ascii=False)]


def _is_repeated(part: object, fields: Mapping[str, Any]) -> bool:
    """LangChain keeps another provider's thinking and calls among the parts of an answer."""
    is_call = _kind(part) in ("tool_use", "tool_call", "function_call")
    return _kind(part) in _THINKING_PARTS or (is_call and bool(fields.get("tool_calls")))


def _kind(part: object) -> object:
    return part.get("type") if isinstance(part, Mapping) else None


def _part(part: object) -> str | _Unread:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind} if kind in _IMAGE_PARTS:
            return _image(part)
        case {"type": str(kind)} if kind != "text":
            raise SettingsError(
                f"A message holds a part of type {kind!r:.40}, but Tenuto reads only text and "
                "images. Leave it out."
            )
    raise SettingsError(f"A content part is {{'type': 'text', 'text': ...}}, not {part!r:.80}.")


def _image(part: Any) -> _Unread:
    """As OpenAI's and Anthropic's APIs, LangChain and transformers give one."""
    keys = ("image_url", "source", "image", "url", "data", "base64", "path")
    for _ in range(2):
        if isinstance(part, Mapping):
            part = next((part[key] for key in keys if part.get(key)), None)
    return _Unread(part)
