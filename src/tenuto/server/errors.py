"""What is said of a failure: to a client its status and message, and to the log its reason.

The log is given no prompt, no answer and no generation's id.
"""

import json
import logging
import re
import traceback
from contextvars import ContextVar
from typing import Any

from starlette.responses import Response

from tenuto.core import errors
from tenuto.core.errors import TenutoError
from tenuto.core.files import home

_STATUSES = {
    errors.SettingsError: 400,
    errors.TemplateError: 400,
    errors.ContextOverflowError: 400,
    errors.UnsupportedModelError: 400,
    errors.ModelNotFoundError: 404,
    errors.LimitError: 503,
}
# Flags and keywords that messages suggest, each with what an HTTP client can use instead.
_OVER_HTTP = {
    "--context, or context=": "num_ctx",
    "--context": "num_ctx",
    "--template, or template=": "/api/create",
    "--template": "template",
    "--quant": "quantize",
    "--memory-limit": "the server's memory limit",
}

_LOGGED_CHARS = 400
# A message shows a client's value after "not", or as Python writes it: in quotes or brackets.
_VALUE = re.compile(r""", not |(?<!\w)b?['"]|[\[{]""")
# What a template or a schema's compiler says follows a colon or is in parentheses.
_OTHERS_WORDS = re.compile(r" \S+(: | \()")
_GENERATION_ID = re.compile(r"(?<=/generations/)[^/\s]+")

FAILURE = "tenuto.failure"  # the key in a request's scope for the `reason_of` its failure

log = logging.getLogger("tenuto.server")
request_id = ContextVar("request_id", default="-")


class HttpError(TenutoError):
    """A refusal that has a meaning only over HTTP."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class StoppedError(errors.LimitError):
    """The server has put an answer on disk, since it shuts down."""

    was_running = False


def no_such_model(name: str) -> errors.ModelNotFoundError:
    return errors.ModelNotFoundError(f"model '{name:.200}' not found")  # Ollama's very words


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return dumps(content).encode()


def dumps(value: object) -> str:
    """On one line, even for a client that also breaks lines at Unicode's other separators.
    A lone surrogate, which UTF-8 cannot hold, becomes a question mark."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if text.isascii():
        return text
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="replace").decode()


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
    for words, over_http in _OVER_HTTP.items():
        message = message.replace(words, over_http)
    return without_home(message)


def expected(error: Exception) -> TenutoError:
    """A bug is logged with its traceback, and becomes an error that a client can be told."""
    if isinstance(error, TenutoError):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))  # `exc_info` could quote a prompt
    log.error("%s met a bug:\n%s%s", request_id.get(), frames, reason_of(error))
    return errors.EngineError(f"Tenuto failed ({type(error).__name__}). Please report this bug.")


def plain_error(error: TenutoError, field: str | None = None) -> dict[str, Any]:
    """Ollama's error body, which is only a message."""
    return {"error": message_of(error, field)}


def without_home(message: str) -> str:
    """Where the server keeps its files is not its clients' business."""
    return message.replace(str(home()), "$TENUTO_HOME")


def reason_of(error: BaseException) -> str:
    message = str(error)
    refusal = isinstance(error, errors.SettingsError | errors.TemplateError)
    if refusal and (found := _OTHERS_WORDS.search(message, endpos=_LOGGED_CHARS)):
        message = f"{message[: found.start(1)]} ..."
    return f"{type(error).__name__}: {without_values(message)}"


def without_values(message: str) -> str:
    """On one line, and only up to where it may begin to quote a client."""
    kept, *rest = _VALUE.split(_GENERATION_ID.sub("*", message[:_LOGGED_CHARS]), maxsplit=1)
    return as_text(f"{kept.rstrip()} ..." if rest else kept)


def as_text(text: str) -> str:
    """With escapes for what could start a line of the log, or command a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
