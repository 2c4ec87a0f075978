"""What the front and a replica say to each other."""

from dataclasses import dataclass, field
from logging import LogRecord
from typing import Any

from starlette.types import Message, Scope

from tenuto.server.errors import request_id
from tenuto.server.requests.delivery import Place

_KEPT = ("type", "http_version", "method", "scheme", "path", "query_string")


@dataclass(frozen=True)
class Relayed:
    """An HTTP request. With a `place`, it only goes on with an answer that has moved."""

    scope: dict[str, Any]
    body: bytes
    request_id: str
    place: Place | None = None

    @classmethod
    def of(cls, scope: Scope, body: bytes) -> "Relayed":
        """It has passed the guard, so a replica needs none of its headers, such as the key."""
        headers = [(b"content-type", b"application/json")]
        return cls(
            {key: scope[key] for key in _KEPT} | {"headers": headers}, body, request_id.get()
        )


@dataclass
class News:
    """What a replica has for a call since it last said."""

    replica: str
    messages: list[Message] = field(default_factory=list)  # of ASGI, for the client
    records: list[LogRecord] = field(default_factory=list)  # of its log
    last_words: bytes = b""  # that end this stream, should the replica be lost
    is_last: bool = False
    route: str = ""
    failure: str = ""  # for the log
    moved: Place | None = None  # the answer waits in the shared folder
    is_leaving: bool = False  # it has not begun the request, and another should
