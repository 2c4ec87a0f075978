"""Events and errors as JSON, for Tenuto's own API and for paused requests on disk.

This does not use pydantic: `tenuto run` reads a server's events with it, and importing pydantic
would delay the first token by a tenth of a second.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, cast, get_args, get_origin, get_type_hints

from tenuto.core import errors
from tenuto.core.events import Event, Failed, Notice

_EVENTS = {kind.__name__: kind for kind in get_args(Event)}
_field_types = cache(get_type_hints)


def encode(event: Event) -> dict[str, Any]:
    body = encode_error(event.error) if isinstance(event, Failed) else _to_json(event)
    return {"event": type(event).__name__, **body}


def decode(record: Mapping[str, Any]) -> Event:
    """Ignores the fields that a later version has added, and reads its new events as notices."""
    if record["event"] == "Failed":
        return Failed(decode_error(record))
    return cast(Event, _from_json(_EVENTS.get(record["event"], Notice), record))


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


def _to_json(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: _to_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple):
        return list(map(_to_json, value))
    return value.hex() if isinstance(value, bytes) else value


def _from_json(kind: Any, value: Any) -> Any:
    if hasattr(kind, "__dataclass_fields__"):
        types = _field_types(kind)
        return kind(
            **{name: _from_json(types[name], value[name]) for name in types if name in value}
        )
    if get_origin(kind) is tuple:
        item_type = get_args(kind)[0]
        return tuple(_from_json(item_type, item) for item in value)
    return bytes.fromhex(value) if kind is bytes else value
