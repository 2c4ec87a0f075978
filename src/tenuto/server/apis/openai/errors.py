"""OpenAI's errors, which have a type, a code and the field at fault."""

from typing import Any

from tenuto.core import errors
from tenuto.core.errors import TenutoError
from tenuto.server.errors import message_of, status_of
from tenuto.server.openapi import TEXT_SCHEMA, object_schema

OPENAI_ERROR_SCHEMA = (
    "OpenAiError",
    object_schema(error=object_schema(message=TEXT_SCHEMA, type=TEXT_SCHEMA)),
)

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_CODES = {
    errors.ContextOverflowError: "context_length_exceeded",
    errors.ModelNotFoundError: "model_not_found",
}


def openai_error(error: TenutoError, field: str | None = None) -> dict[str, Any]:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    code = next((code for known, code in _CODES.items() if isinstance(error, known)), None)
    body: dict[str, Any] = {
        "message": message_of(error, field),
        "type": kind,
        "param": field,
        "code": code,
    }
    if isinstance(error, errors.ContextOverflowError):  # llama-server's counts
        body |= {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
    return {"error": body}
