"""Ollama's errors, which are only a message."""

from typing import Any

from tenuto.core.errors import TenutoError
from tenuto.server.errors import message_of
from tenuto.server.openapi import TEXT_SCHEMA, object_schema

OLLAMA_ERROR_SCHEMA = "Error", object_schema(error=TEXT_SCHEMA)


def ollama_error(error: TenutoError, field: str | None = None) -> dict[str, Any]:
    return {"error": message_of(error, field)}
