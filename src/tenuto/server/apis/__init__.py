"""The HTTP APIs that the server speaks. To add one, write its `HttpApi` and list it in `APIS`."""

from starlette.responses import Response

from tenuto.core.errors import TenutoError
from tenuto.server.apis import native, ollama, openai
from tenuto.server.errors import ErrorResponse
from tenuto.server.http_api import HttpApi

APIS = (ollama.API, openai.API, native.API)

REPLY_FORMATS = {reply.name: reply for api in APIS for reply in api.reply_formats}

_BY_PREFIX = {prefix: api for api in APIS for prefix in api.prefixes}


def api_for(path: str) -> HttpApi:
    return _BY_PREFIX[max(filter(path.startswith, _BY_PREFIX), key=len)]


def error_response(path: str, error: TenutoError, field: str | None = None) -> Response:
    """An error in the shape that the clients of `path` expect, even if it has no route."""
    return ErrorResponse(error, api_for(path).error_body(error, field))
