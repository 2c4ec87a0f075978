"""Failures as HTTP replies, in the shape that each API's clients expect."""

import json
import logging
from typing import Any

from starlette.responses import Response

from tenuto import errors, wire
from tenuto.errors import TenutoError
from tenuto.files import home

_STATUSES = {
    errors.SettingsError: 400,
    errors.TemplateError: 400,
    errors.ContextOverflowError: 400,
    errors.UnsupportedModelError: 400,
    errors.ModelNotFoundError: 404,
    errors.LimitError: 503,
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_OWN_ROUTES = ("/api/generations", "/api/loaded")

log = logging.getLogger("tenuto.server")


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


def message_of(error: TenutoError) -> str:
    """Where the server keeps its files is not its clients' business."""
    return str(error).replace(str(home()), "$TENUTO_HOME")


def ollama_error(error: TenutoError) -> dict[str, Any]:
    return {"error": message_of(error)}


def openai_error(error: TenutoError) -> dict[str, Any]:
    status = status_of(error)
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    body: dict[str, Any] = {"message": message_of(error), "type": kind, "param": None, "code": None}
    if isinstance(error, errors.ContextOverflowError):  # OpenAI's code, and llama-server's counts
        counts = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
        body |= {"code": "context_length_exceeded", **counts}
    return {"error": body}


def own_error(error: TenutoError) -> dict[str, Any]:
    """Ollama's shape, and what `tenuto.connect` needs to raise the same exception."""
    return wire.encode_error(error) | ollama_error(error)


def has_openai_errors(path: str) -> bool:
    return path.startswith("/v1")


def error_response(path: str, error: TenutoError) -> Response:
    shape = own_error if path.startswith(_OWN_ROUTES) else ollama_error
    body, status = (openai_error if has_openai_errors(path) else shape)(error), status_of(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return Json(body, status, headers)


def expected(error: Exception) -> TenutoError:
    """A bug is logged with its traceback, and becomes an error that a client can be told."""
    if isinstance(error, TenutoError):
        return error
    log.error("A request failed", exc_info=error)
    return errors.EngineError(f"Tenuto failed ({type(error).__name__}). Please report this bug.")
