"""The ASGI application: the routes, behind the guard."""

from contextlib import suppress

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from tenuto import __version__
from tenuto.core.errors import SettingsError, TenutoError
from tenuto.server import health, page, request_log
from tenuto.server.apis import APIS, api_for, error_response
from tenuto.server.errors import HttpError, Json, expected
from tenuto.server.guard import KeyGuard, OriginGuard, origin_pattern
from tenuto.server.http_api import sent_part
from tenuto.server.openapi import describe_replies
from tenuto.server.service import Service
from tenuto.server.unpacking import JsonBody, PlainPath


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Tenuto",
        version=__version__,
        default_response_class=Json,
        docs_url=None,  # both pages would load their scripts from elsewhere
        redoc_url=None,
    )
    app.state.service = service
    api_routers = [router for api in APIS for router in api.routers]
    for router in (*api_routers, health.router, page.router):
        app.include_router(router)
    describe_replies(app, api_for)
    for kind in (TenutoError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    # The last that is added sees a request first.
    app.add_middleware(JsonBody)
    app.add_middleware(KeyGuard, service.config)
    app.add_middleware(  # outside the guard: a preflight has no key, and a page must see a 401
        CORSMiddleware,
        allow_origin_regex=origin_pattern(service.config),
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["X-Generation-Id", request_log.HEADER],
    )
    app.add_middleware(OriginGuard, service.config)
    app.add_middleware(PlainPath)
    app.add_middleware(request_log.RequestLog, service.metrics.requests)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    headers, field = {}, None
    if isinstance(error, RequestValidationError):
        error, field = _first_problem(error)
    elif isinstance(error, HTTPException):
        headers, error = dict(error.headers or {}), _http_error(error)
    failure = expected(error)
    response = error_response(
        request.scope["path"], failure, field or await _field(request, failure)
    )
    response.headers.update(headers)
    return response


async def _field(request: Request, error: TenutoError) -> str | None:
    """Only the errors of a route that has parsed its body are about a field."""
    route = request.scope.get("route")
    if isinstance(error, HttpError) or not getattr(route, "body_field", None):
        return None
    with suppress(ValueError, RecursionError):  # it has none, or that is not JSON
        return api_for(request.scope["path"]).field_at_fault(error, await request.json())
    return None


def _http_error(error: HTTPException) -> HttpError:
    if not isinstance(error.__cause__, UnicodeDecodeError):
        return HttpError(error.status_code, error.detail)
    return HttpError(400, "The body is not text in UTF-8. Send JSON in UTF-8, plain or in gzip.")


def _first_problem(error: RequestValidationError) -> tuple[SettingsError, str | None]:
    """With the field that it is in, if pydantic says which."""
    problem = error.errors()[0]
    _, *steps = problem["loc"]
    if problem["type"] == "json_invalid":
        cause = f"{problem['ctx']['error']} at {steps[-1]}"
        return SettingsError(f"The body is not valid JSON: {cause}."), None
    if problem["type"] == "value_error":
        return SettingsError(str(problem["ctx"]["error"])), None
    if problem["type"] == "missing":
        missing = ".".join(map(str, steps))[:120]
        return SettingsError(f"{missing or 'A JSON body'} is required"), missing or None
    # pydantic's path goes on with the members of a union, which are no fields.
    sent = sent_part(steps, error.body) or sent_part(["options", *steps], error.body)
    field = str(sent or next(iter(steps), ""))[:120]
    return SettingsError(f"{field or 'The body'}: {problem['msg']}."), field or None
