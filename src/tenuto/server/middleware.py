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

from tenuto.core.images import MAX_IMAGES
from tenuto.server.apis import error_response
from tenuto.server.config import MAX_BODY_BYTES, MAX_IMAGES_BYTES
from tenuto.server.errors import FAILURE, HttpError, expected, log, reason_of, request_id
from tenuto.server.guard import Guard

ID_HEADER = "X-Request-Id"

_CLIENT_LEFT = 499  # before any reply; the number is nginx's
_MAY_BE_AN_ID = re.compile(r"[\w.~:-]{16,}")  # a generation's, even in a path that has no route
_ORIGIN = re.compile(r"^https?://[^/]*", re.IGNORECASE)  # a client that expects a proxy sends it
_API = re.compile(r"/+(api|v1)/+(.*?)/?", re.DOTALL)
_SEVERAL_A_SECOND = "/api/page/markdown"
_GZIP = 16 + zlib.MAX_WBITS
_IMAGE = re.compile(rb'[",](?:\\?/9j\\?/|iVBORw|R0lGOD|UklGR)')  # how each format starts in base64
_MOST_BYTES = MAX_BODY_BYTES + MAX_IMAGES_BYTES
_TOO_LARGE = (
    f"The request is larger than {MAX_BODY_BYTES // 2**20} MiB and {MAX_IMAGES_BYTES // 2**20} MiB "
    "of images. Send less at a time."
)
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
            _log_request(own_id, scope, status, monotonic() - began)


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


def _log_request(own_id: str, scope: Scope, status: int, seconds: float) -> None:
    """Without its query, in which some clients send a key."""
    client, _ = scope.get("client") or ("-", 0)
    path = quote(_MAY_BE_AN_ID.sub("*", scope["path"])[:200], safe="/:*", errors="replace")
    fields = {"request_id": own_id, "client": client, "method": scope["method"][:20], "path": path}
    fields |= {"status": status, "seconds": round(seconds, 3)}
    line = "%(request_id)s %(client)s %(method)s %(path)s %(status)d %(seconds).3f s"
    if FAILURE in scope:
        line, fields["reason"] = f"{line}: %(reason)s", scope[FAILURE]
    usual = logging.DEBUG if (path, status) == (_SEVERAL_A_SECOND, 200) else logging.INFO
    log.log(logging.ERROR if status >= 500 else usual, line, fields)


def _json_body(headers: MutableHeaders, receive: Receive) -> Receive:
    """Any body but a blob is JSON, plain or in gzip, and is limited in size either way."""
    headers["content-type"] = "application/json"  # Ollama's own `curl -d` calls it a form
    if int(headers.get("content-length", 0)) > _MOST_BYTES:
        raise HttpError(413, _TOO_LARGE)
    zipped = headers.get("content-encoding", "").lower() in ("gzip", "x-gzip")
    return _limited(_unzipped(receive) if zipped else receive)


def _limited(receive: Receive) -> Receive:
    """An image is one long string, which costs the parser far less than as much other JSON."""
    size_bytes = images_bytes = 0
    in_image, end_of_last = False, b""

    async def counting() -> Message:
        nonlocal size_bytes, images_bytes, in_image, end_of_last
        message = await receive()
        size_bytes += len(body := message.get("body", b""))
        data, at = end_of_last + body, 0
        for _ in range(2 * MAX_IMAGES + 1):
            if in_image:
                in_image = (end := data.find(b'"', at)) < 0
                end = len(data) if in_image else end
                images_bytes, at = images_bytes + end - at, end
            if in_image or not (start := _IMAGE.search(data, at)):
                break
            in_image, at = True, start.end()
        end_of_last = data[max(at, len(data) - 8) :]
        if size_bytes > MAX_BODY_BYTES + min(images_bytes, MAX_IMAGES_BYTES):
            raise HTTPException(413, _TOO_LARGE)
        return message

    return counting


def _unzipped(receive: Receive) -> Receive:
    """No piece is unpacked further than it takes to see that it is too large."""
    unpacker, packed_bytes = zlib.decompressobj(_GZIP), 0

    async def unpacking() -> Message:
        nonlocal packed_bytes
        message = await receive()
        if (packed_bytes := packed_bytes + len(message.get("body", b""))) > _MOST_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        try:
            body = unpacker.decompress(message.get("body", b""), _MOST_BYTES + 1)
        except zlib.error as error:
            raise HTTPException(400, _NOT_GZIP) from error
        return {**message, "body": body}

    return unpacking
