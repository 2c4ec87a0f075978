"""The ASGI application: the routes behind the middleware, and how their refusals are worded."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tenuto import __version__
from tenuto.core.errors import ContextOverflowError, SettingsError, TenutoError
from tenuto.server import health, page
from tenuto.server.apis import APIS, api_for, error_response
from tenuto.server.errors import HttpError, Json, expected
from tenuto.server.guard import Guard
from tenuto.server.middleware import ID_HEADER, Admission, Entrance
from tenuto.server.page import helpers
from tenuto.server.replies import Object
from tenuto.server.service import Service
from tenuto.text.template import RefusalError

_COMMON_FIELDS = {
    "context": ("num_ctx",),
    **{name: (f"cascade.{name}",) for name in ("small", "threshold", "plausibility")},
}


def create_routes(service: Service) -> ASGIApp:
    """Without the guard, and without Starlette's own reply to a bug."""
    app = _routes(service)
    whole: Any = app.build_middleware_stack()

    async def routes(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = app
        await whole.app(scope, receive, send)

    return routes


def _routes(service: Service) -> FastAPI:
    app = FastAPI(
        title="Tenuto",
        version=__version__,
        default_response_class=Json,
        docs_url=None,  # both pages would load their scripts from elsewhere
        redoc_url=None,
    )
    app.state.service = service
    api_routers = [router for api in APIS for router in api.routers]
    for router in (*api_routers, health.router, page.router, helpers.router):
        app.include_router(router)
    app.openapi = cache(partial(_with_replies, app.openapi))  # type: ignore[method-assign]
    for kind in (TenutoError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=499))
    return app


def create_app(service: Service) -> FastAPI:
    app, guard = _routes(service), Guard(service.config)
    app.add_middleware(service.around)
    app.add_middleware(Admission, guard)  # the last that is added sees a request first
    app.add_middleware(
        CORSMiddleware,
        allow_origin_regex=guard.origins.pattern,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["X-Generation-Id", ID_HEADER],
    )
    app.add_middleware(Entrance, guard, service.metrics.requests)
    return app


def _with_replies(generate: Callable[[], Object]) -> Object:
    """/openapi.json. FastAPI works out only the requests by itself: it would promise a 422, which
    no client is ever sent, and take `Json` for a string."""
    document = generate()
    schemas = document["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    for path, operations in document["paths"].items():
        api = api_for(path)
        schemas.setdefault(api.error_name, _schema(api.error_body(TenutoError(""), None)))
        error = {Json.media_type: {"schema": {"$ref": f"#/components/schemas/{api.error_name}"}}}
        for method, operation in operations.items():
            replies, body = operation["responses"], {} if method == "head" else {"content": error}
            if success := replies["200"].get("content", {}).get(Json.media_type):
                success["schema"] = {"type": "object"}
            replies.pop("422", None)
            replies["4XX"] = {"description": "Refused", **body}
            replies["5XX"] = {"description": "Failed", **body}
    return document


def _schema(example: Object | str | int) -> Object:
    """Of an error's body. Every error has the fields that even an empty one has."""
    if isinstance(example, str | int):
        return {"type": "string" if isinstance(example, str) else "integer"}
    fields = {name: _schema(value) for name, value in example.items() if value is not None}
    return {"type": "object", "properties": fields, "required": list(fields)}


async def _refuse(request: Request, error: Exception) -> Response:
    headers, field = {}, None
    if isinstance(error, RequestValidationError):
        error, field = _first_problem(error)
    elif isinstance(error, HTTPException):
        headers, error = dict(error.headers or {}), _http_error(error)
    failure = expected(error)
    response = error_response(request.scope, failure, field or await _field(request, failure))
    response.headers.update(headers)
    return response


async def _field(request: Request, error: TenutoError) -> str | None:
    """The dotted path in the body of what an error is about, or None if that was not sent.

    An error names a setting as the library does, such as `max_tokens`. A client may have sent
    that as `options.num_predict`, or as `max_output_tokens`.
    """
    has_body = getattr(request.scope.get("route"), "body_field", None)  # which it has parsed
    about_prompt = isinstance(error, ContextOverflowError | RefusalError)
    setting = "messages" if about_prompt else error.setting
    if isinstance(error, HttpError) or not (has_body and setting):
        return None
    names = {**_COMMON_FIELDS, **api_for(request.scope["path"]).fields}.get(setting, (setting,))
    paths = (f"{place}{name}" for name in names for place in ("", "options."))
    with suppress(ValueError, RecursionError):  # it is empty, or not JSON
        body = await request.json()
        return next((path for path in paths if _sent_part(path.split("."), body) == path), None)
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
    sent = _sent_part(steps, error.body) or _sent_part(["options", *steps], error.body)
    field = str(sent or next(iter(steps), ""))[:120]
    return SettingsError(f"{field or 'The body'}: {problem['msg']}."), field or None


def _sent_part(steps: Iterable[str | int], body: object) -> str:
    """As much of a path as leads to a value in `body`. The case of a name does not matter."""
    found = []
    for step in map(str, steps):
        if isinstance(body, dict):
            body = next((value for name, value in body.items() if name.lower() == step), None)
        elif isinstance(body, list) and step.isdecimal() and int(step) < len(body):
            body = body[int(step)]
        else:
            break
        if body is None:
            break
        found.append(step)
    return ".".join(found)
