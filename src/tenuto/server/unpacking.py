"""Takes a request as clients really send it, and hands on the plain form that the routes expect."""

import re
import zlib

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tenuto.server.apis import error_response
from tenuto.server.config import MAX_BODY_BYTES
from tenuto.server.errors import HttpError

_ORIGIN = re.compile(r"^https?://[^/]*", re.IGNORECASE)  # a client that expects a proxy sends it
_API = re.compile(r"/+(api|v1)/+(.*?)/?", re.DOTALL)
_GZIP = 16 + zlib.MAX_WBITS
_TOO_LARGE = f"The request is larger than {MAX_BODY_BYTES // 2**20} MiB. Send less at a time."
_NOT_GZIP = "The body is not the gzip that its Content-Encoding says. Leave that header out."


class PlainPath:
    """Joining a base URL and a route often leaves a slash too many. A redirect would not help,
    since curl and Java's client follow none."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = _ORIGIN.sub("", scope["path"]) or "/"
        scope["path"] = found.expand(r"/\1/\2") if (found := _API.fullmatch(path)) else path
        await self._app(scope, receive, send)


class JsonBody:
    """Any body but a blob is JSON, plain or in gzip, and is limited in size either way."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers, app = scope["path"], MutableHeaders(scope=scope), self._app
        if not path.startswith("/api/blobs/"):
            headers["content-type"] = "application/json"  # Ollama's own `curl -d` calls it a form
            receive = _limited(receive)
            if headers.get("content-encoding", "").lower() in ("gzip", "x-gzip"):
                receive = _limited(_unzipped(receive))
            if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
                app = error_response(path, HttpError(413, _TOO_LARGE))
        await app(scope, receive, send)


def _limited(receive: Receive) -> Receive:
    """For a body that does not declare its length."""
    size_bytes = 0

    async def counting() -> Message:
        nonlocal size_bytes
        message = await receive()
        size_bytes += len(message.get("body", b""))
        if size_bytes > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        return message

    return counting


def _unzipped(receive: Receive) -> Receive:
    """No piece is unpacked further than it takes to see that it is too large."""
    unpacker = zlib.decompressobj(_GZIP)

    async def unpacking() -> Message:
        message = await receive()
        try:
            body = unpacker.decompress(message.get("body", b""), MAX_BODY_BYTES + 1)
        except zlib.error as error:
            raise HTTPException(400, _NOT_GZIP) from error
        return {**message, "body": body}

    return unpacking
