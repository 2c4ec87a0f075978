"""The HTTP APIs that the server speaks. To add one, write its `HttpApi` and list it in `APIS`."""

from starlette.responses import Response
from starlette.types import Scope

from tenuto.core.errors import TenutoError
from tenuto.server.apis import anthropic, llama_server, native, ollama, openai
from tenuto.server.errors import FAILURE, Json, reason_of, status_of
from tenuto.server.service import HttpApi

APIS = (ollama.API, openai.API, anthropic.API, llama_server.API, native.API)

_BY_PREFIX = {prefix: api for api in APIS for prefix in api.prefixes}


def api_for(path: str) -> HttpApi:
    return _BY_PREFIX[max(filter(path.startswith, _BY_PREFIX), key=len)]


def error_response(scope: Scope, error: TenutoError, field: str | None = None) -> Response:
    """An error in the shape that the clients of the request's path expect, even with no route."""
    scope[FAILURE], status = reason_of(error), status_of(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return Json(api_for(scope["path"]).error_body(error, field), status, headers)
