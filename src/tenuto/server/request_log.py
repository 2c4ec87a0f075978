"""Gives each request an id, counts it, and logs who asked for what, and why that failed."""

import logging
import re
import secrets
from time import monotonic
from urllib.parse import quote

from prometheus_client import Counter
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tenuto.server.apis import error_response
from tenuto.server.errors import FAILURE, expected, log, request_id
from tenuto.server.redaction import reason_of

HEADER = "X-Request-Id"

_CLIENT_LEFT = 499  # before any reply; the number is nginx's
_MAY_BE_AN_ID = re.compile(r"[\w.~:-]{16,}")  # a generation's, even in a path that has no route


class RequestLog:
    """It is outermost, so it also turns a bug into a reply."""

    def __init__(self, app: ASGIApp, requests: Counter) -> None:
        self._app, self._requests = app, requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status, own_id = monotonic(), _CLIENT_LEFT, secrets.token_hex(6)
        request_id.set(own_id)

        async def watching(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[HEADER] = own_id
            await send(message)

        try:
            await self._app(scope, receive, watching)
        except Exception as error:
            failure = expected(error)
            scope[FAILURE] = reason_of(failure)
            if status == _CLIENT_LEFT:
                await error_response(scope["path"], failure)(scope, receive, watching)
        finally:
            self._requests.labels(getattr(scope.get("route"), "path", "other"), status).inc()
            line = f"{own_id} {_request(scope)} {status} {monotonic() - began:.3f} s"
            reason = f": {scope[FAILURE]}" if FAILURE in scope else ""
            log.log(logging.ERROR if status >= 500 else logging.INFO, "%s%s", line, reason)


def _request(scope: Scope) -> str:
    """Without its query, in which some clients send a key."""
    client, _ = scope.get("client") or ("-", 0)
    path = quote(_MAY_BE_AN_ID.sub("*", scope["path"])[:200], safe="/:*", errors="replace")
    return f"{client} {scope['method']:.20} {path}"
