"""What every API says of a failure: its status, and its message in a client's words."""

import json
import logging
import traceback
from contextvars import ContextVar
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tenuto.core import errors
from tenuto.core.errors import TenutoError
from tenuto.core.files import home
from tenuto.server.redaction import reason_of

_STATUSES = {
    errors.SettingsError: 400,
    errors.TemplateError: 400,
    errors.ContextOverflowError: 400,
    errors.UnsupportedModelError: 400,
    errors.ModelNotFoundError: 404,
    errors.LimitError: 503,
}
# The ways out that messages name for the command line and the library, and what a client can do.
_WAYS_OUT = {
    "--context, or context=": "num_ctx",
    "--context": "num_ctx",
    "--template, or template=": "/api/create",
    "--template": "template",
    "--quant": "quantize",
    "--memory-limit": "the server's memory limit",
}

FAILURE = "tenuto.failure"  # the key in a request's scope for the `reason_of` its failure

log = logging.getLogger("tenuto.server")
request_id = ContextVar("request_id", default="-")


class HttpError(TenutoError):
    """A refusal that has a meaning only over HTTP."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def no_such_model(name: str) -> errors.ModelNotFoundError:
    return errors.ModelNotFoundError(f"model '{name:.200}' not found")  # Ollama's very words


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return dumps(content).encode(errors="replace")


def dumps(value: object) -> str:
    """On one line, even for a client that also breaks lines at Unicode's other separators."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    for separator in "" if text.isascii() else "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text


def status_of(error: TenutoError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def message_of(error: TenutoError, field: str | None = None) -> str:
    """In a client's words. `field` is what it sent for the setting at fault."""
    message = str(error)
    if error.setting and message.startswith(error.setting):  # the rest quotes a value
        return (field or error.setting) + without_home(message.removeprefix(error.setting))
    return for_clients(message)


def for_clients(message: str) -> str:
    for words, over_http in _WAYS_OUT.items():
        message = message.replace(words, over_http)
    return without_home(message)


def expected(error: Exception) -> TenutoError:
    """A bug is logged with its traceback, and becomes an error that a client can be told."""
    if isinstance(error, TenutoError):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))  # `exc_info` could quote a prompt
    log.error("%s met a bug:\n%s%s", request_id.get(), frames, reason_of(error))
    return errors.EngineError(f"Tenuto failed ({type(error).__name__}). Please report this bug.")


class ErrorResponse(Json):
    def __init__(self, error: TenutoError, body: dict[str, Any]) -> None:
        status = status_of(error)
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
        super().__init__(body, status, headers)
        self._reason = reason_of(error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[FAILURE] = self._reason
        await super().__call__(scope, receive, send)


def without_home(message: str) -> str:
    """Where the server keeps its files is not its clients' business."""
    return message.replace(str(home()), "$TENUTO_HOME")
