"""What a request passes before its route: `Entrance`, Starlette's CORS, and `Admission`.

They take a request as clients really send it, and hand on the plain form that the routes expect.
"""

import logging
import re
import secrets
import zlib
from time import monotonic
from urllib.parse import quote

from prometheus_client import Counter
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tenuto.server.apis import error_response
from tenuto.server.config import MAX_BODY_BYTES
from tenuto.server.errors import FAILURE, HttpError, expected, log, reason_of, request_id
from tenuto.server.guard import Guard

ID_HEADER = "X-Request-Id"

_CLIENT_LEFT = 499  # before any reply; the number is nginx's
_MAY_BE_AN_ID = re.compile(r"[\w.~:-]{16,}")  # a generation's, even in a path that has no route
_ORIGIN = re.compile(r"^https?://[^/]*", re.IGNORECASE)  # a client that expects a proxy sends it
_API = re.compile(r"/+(api|v1)/+(.*?)/?", re.DOTALL)
_GZIP = 16 + zlib.MAX_WBITS
_TOO_LARGE = f"The request is larger than {MAX_BODY_BYTES // 2**20} MiB. Send less at a time."
_NOT_GZIP = "The body is not the gzip that its Content-Encoding says. Leave that header out."


class Entrance:
    """Gives each request an id, refuses foreign pages, and logs who asked for what, and why that
    failed. It is outermost, so it also turns a bug into a reply."""

    def __init__(self, app: ASGIApp, guard: Guard, requests: Counter) -> None:
        self._app, self._guard, self._requests = app, guard, requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status, own_id = monotonic(), _CLIENT_LEFT, secrets.token_hex(6)
        request_id.set(own_id)

        async def watching(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[ID_HEADER] = own_id
            await send(message)

        try:
            scope["path"] = _plain(scope["path"])
            self._guard.check_origin(Headers(scope=scope))
            await self._app(scope, receive, watching)
        except Exception as error:
            failure = expected(error)
            scope[FAILURE] = reason_of(failure)
            if status == _CLIENT_LEFT:
                await error_response(scope, failure)(scope, receive, watching)
        finally:
            self._requests.labels(getattr(scope.get("route"), "path", "other"), status).inc()
            line = f"{own_id} {_request(scope)} {status} {monotonic() - began:.3f} s"
            reason = f": {scope[FAILURE]}" if FAILURE in scope else ""
            log.log(logging.ERROR if status >= 500 else logging.INFO, "%s%s", line, reason)


class Admission:
    """Asks for the key, and limits the body. It is inside CORS, since a preflight has no key,
    and a page must see a refusal."""

    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers = self._app, MutableHeaders(scope=scope)
        try:
            self._guard.check_key(scope["path"], headers)
            if not scope["path"].startswith("/api/blobs/"):
                receive = _json_body(headers, receive)
        except HttpError as error:
            app = error_response(scope, error)
        await app(scope, receive, send)


def _plain(path: str) -> str:
    """Joining a base URL and a route often leaves a slash too many. A redirect would not help,
    since curl and Java's client follow none."""
    path = _ORIGIN.sub("", path) or "/"
    return found.expand(r"/\1/\2") if (found := _API.fullmatch(path)) else path


def _request(scope: Scope) -> str:
    """Without its query, in which some clients send a key."""
    client, _ = scope.get("client") or ("-", 0)
    path = quote(_MAY_BE_AN_ID.sub("*", scope["path"])[:200], safe="/:*", errors="replace")
    return f"{client} {scope['method']:.20} {path}"


def _json_body(headers: MutableHeaders, receive: Receive) -> Receive:
    """Any body but a blob is JSON, plain or in gzip, and is limited in size either way."""
    headers["content-type"] = "application/json"  # Ollama's own `curl -d` calls it a form
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HttpError(413, _TOO_LARGE)
    zipped = headers.get("content-encoding", "").lower() in ("gzip", "x-gzip")
    return _limited(_unzipped(_limited(receive)) if zipped else receive)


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
