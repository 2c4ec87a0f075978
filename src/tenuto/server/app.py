"""The ASGI application: the routes, behind the guard."""

from time import monotonic

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tenuto import __version__
from tenuto.errors import SettingsError, TenutoError
from tenuto.server import (
    catalog,
    embeddings,
    generations,
    library,
    management,
    ollama,
    openai,
    page,
    responses,
    status,
)
from tenuto.server.errors import HttpError, Json, error_response, expected, log
from tenuto.server.guard import Doorman, Guard, origin_pattern
from tenuto.server.openapi import describe_replies
from tenuto.server.service import Service

_ROUTERS = (
    ollama.router,
    openai.router,
    responses.router,
    generations.router,
    library.router,
    status.router,
    catalog.router,
    management.router,
    embeddings.router,
    page.router,
)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Tenuto",
        version=__version__,
        default_response_class=Json,
        docs_url=None,  # both pages would load their scripts from elsewhere
        redoc_url=None,
    )
    app.state.service = service
    for router in _ROUTERS:
        app.include_router(router)
    describe_replies(app)
    for kind in (TenutoError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, service.config)
    app.add_middleware(  # outside the guard: a preflight has no key, and a page must see a 401
        CORSMiddleware,
        allow_origin_regex=origin_pattern(service.config),
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["X-Generation-Id"],
    )
    app.add_middleware(Doorman, service.config)
    app.add_middleware(_Recorder, service)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, RequestValidationError):
        error = SettingsError(_first_problem(error))
    elif isinstance(error, HTTPException):
        headers, error = dict(error.headers or {}), HttpError(error.status_code, error.detail)
    response = error_response(request.url.path, expected(error))
    response.headers.update(headers)
    return response


def _first_problem(error: RequestValidationError) -> str:
    problem = error.errors()[0]
    if problem["type"] == "json_invalid":
        return f"The body is not valid JSON: {problem['ctx']['error']} at {problem['loc'][-1]}."
    field = ".".join(map(str, problem["loc"][1:]))[:120]
    if problem["type"] == "missing":
        return f"{field or 'A JSON body'} is required"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{field or 'The body'}: {problem['msg']}."


class _Recorder:
    """Counts and logs each request by its route, since its path may hold a generation's id."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._requests = app, service.metrics.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status_code = monotonic(), 499  # the client left before any reply

        async def watching(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            await self._app(scope, receive, watching)
        except Exception as error:
            failure = expected(error)
            if status_code == 499:
                await error_response(scope["path"], failure)(scope, receive, watching)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._requests.labels(route, status_code).inc()
            log.info("%d %s %s %.3f s", status_code, scope["method"], route, monotonic() - began)
