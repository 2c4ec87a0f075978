"""What /openapi.json says of replies. FastAPI works out only the requests by itself."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from fastapi import FastAPI

from tenuto.server.errors import Json
from tenuto.server.http_api import HttpApi

Replies: TypeAlias = dict[int | str, dict[str, Any]]

TEXT_SCHEMA = {"type": "string"}


def object_schema(**required: object) -> dict[str, Any]:
    return {"type": "object", "properties": required, "required": list(required)}


def sends(*media_types: str) -> Replies:
    """For a route's `responses`: the forms that a success has, beside its response class's."""
    return {200: {"content": {media_type: {} for media_type in media_types}}}


LINES = sends("application/x-ndjson")
EVENTS = sends("text/event-stream")
EITHER = sends("application/x-ndjson", "text/event-stream")


def describe_replies(app: FastAPI, api_for: Callable[[str], HttpApi]) -> None:
    """FastAPI would promise a 422, which no client is ever sent, and take `Json` for a string."""
    generate = app.openapi

    @cache
    def document() -> dict[str, Any]:
        whole = generate()
        schemas = whole["components"]["schemas"]
        del schemas["HTTPValidationError"], schemas["ValidationError"]
        for path, operations in whole["paths"].items():
            error_name, error_schema = api_for(path).error_schema
            schemas[error_name] = error_schema
            for method, operation in operations.items():
                replies = operation["responses"]
                if success := replies["200"].get("content", {}).get(Json.media_type):
                    success["schema"] = {"type": "object"}
                replies.pop("422", None)
                replies |= _failures(error_name, method)
        return whole

    app.openapi = document  # type: ignore[method-assign]


def _failures(name: str, method: str) -> dict[str, Any]:
    content = {Json.media_type: {"schema": {"$ref": f"#/components/schemas/{name}"}}}
    body = {} if method == "head" else {"content": content}
    return {"4XX": {"description": "Refused", **body}, "5XX": {"description": "Failed", **body}}
