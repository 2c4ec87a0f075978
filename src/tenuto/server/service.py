"""An API describes itself in an `HttpApi`, and is given the `Service`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, TypeVar, cast

from fastapi import APIRouter, Depends, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from tenuto.api.model import LoadedModel
from tenuto.core.errors import TenutoError
from tenuto.server.bodies import GenerationRequest, LeasingRequest
from tenuto.server.config import Config
from tenuto.server.errors import Json, plain_error
from tenuto.server.metrics import Metrics
from tenuto.server.replies import Object
from tenuto.server.requests.delivery import TranscriptResponse
from tenuto.server.requests.tracker import RequestTracker
from tenuto.server.residents import Residents
from tenuto.store import Store

_T = TypeVar("_T")


@dataclass(frozen=True)
class HttpApi:
    """What the server must know of an API: its routes, and how it words errors."""

    prefixes: tuple[str, ...]  # of the paths whose errors it words; the longest match wins
    routers: tuple[APIRouter, ...]
    error_body: Callable[[TenutoError, str | None], Object] = plain_error  # and the field at fault
    error_name: str = "Error"  # of that body in /openapi.json; the first API to use it defines it
    # The request fields that can give a setting, where they are not named as the setting is.
    # If a client sends two of them, the first counts.
    fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


class Service:
    """What all routes share."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.store = Store(names_only=True)
        self.residents = Residents(config, self.store)
        self.metrics = Metrics()
        self.requests = RequestTracker(config, self.residents, self.metrics.record)
        self.is_preloading = bool(config.preload)
        self._own: dict[type, object] = {}

    async def preload(self) -> None:
        for name in self.config.preload:
            with await self.residents.lease_by_name(name, {}, math.inf, None):
                pass
        self.is_preloading = False

    def around(self, routes: ASGIApp) -> ASGIApp:
        """For a service that answers some requests otherwise than by its routes."""
        return routes

    async def paused_models(self) -> list[str]:
        requests = await self.requests.unfinished()
        return [request.spec.model for request in requests if request.state == "paused"]

    async def drain(self, hurry: Callable[[], bool]) -> None:
        await self.requests.drain(hurry)

    async def answer(self, body: GenerationRequest) -> Response:
        """Starts the generations of a request, and returns what will deliver them."""
        request = await self.requests.start(body)
        return TranscriptResponse(request, self.config.heartbeat_seconds, body.stream, offset=None)

    async def ask(
        self, body: LeasingRequest, context: int, work: Callable[[LoadedModel], object]
    ) -> Response:
        """For what needs a model and writes no text. An answer usually follows, so even a
        `keep_alive` of 0 does not unload the model yet."""
        leasing = self.residents.lease_by_name(
            body.model, {}, body.keep_alive or None, context or None
        )
        with await leasing as lease:
            return Json(await lease.run(work))

    def own(self, kind: type[_T]) -> _T:
        """The one instance of a class in which an API keeps something between requests."""
        if kind not in self._own:
            self._own[kind] = kind()
        return cast(_T, self._own[kind])


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
