"""Events as JSON, to cross a socket or wait on a disk, and come back equal."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from tenuto.core import errors
from tenuto.core.events import (
    Done,
    Event,
    Failed,
    Logprob,
    Notice,
    Preview,
    PromptProgress,
    Result,
    Text,
    Timings,
    ToolCall,
)


def encode(event: Event) -> dict[str, Any]:
    if isinstance(event, Failed):
        return {"event": "Failed", **encode_error(event.error)}
    return {"event": type(event).__name__, **_plain(event)}


def decode(record: Mapping[str, Any]) -> Event:
    """Fields that a later version has added are left out."""
    match record["event"]:
        case "Text":
            return Text(**_arguments(Text, record))
        case "Preview":
            return Preview(str(record["text"]))
        case "PromptProgress":
            return PromptProgress(**_arguments(PromptProgress, record))
        case "Done":
            return Done(Result(**_arguments(Result, record["result"])))
        case "Failed":
            return Failed(decode_error(record))
    return Notice(str(record["text"]))


def encode_error(error: errors.TenutoError) -> dict[str, Any]:
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    record = {"error": str(error), "kind": kind.__name__}
    if isinstance(error, errors.ContextOverflowError):
        counts = {"prompt_tokens": error.prompt_tokens, "context": error.context}
        return record | counts | {"at_least": error.at_least}
    return record


def decode_error(record: Mapping[str, Any]) -> errors.TenutoError:
    if record.get("kind") == "ContextOverflowError":
        return errors.ContextOverflowError(
            record["prompt_tokens"], record["context"], at_least=record.get("at_least", False)
        )
    kind = getattr(errors, str(record.get("kind")), None)
    if isinstance(kind, type) and issubclass(kind, errors.TenutoError):
        return kind(record["error"])
    return errors.TenutoError(record["error"])


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value.hex() if isinstance(value, bytes) else value


def _arguments(kind: type, record: Mapping[str, Any]) -> dict[str, Any]:
    names = [field.name for field in fields(kind) if field.name in record]
    return {name: _field(name, record[name]) for name in names}


def _field(name: str, value: Any) -> Any:
    match name:
        case "tokens":
            return tuple(value)
        case "piece":
            return bytes.fromhex(value)
        case "timings":
            return Timings(**_arguments(Timings, value))
        case "logprobs" | "top":
            return tuple(Logprob(**_arguments(Logprob, entry)) for entry in value)
        case "tool_calls":
            return tuple(ToolCall(**_arguments(ToolCall, call)) for call in value)
    return value
