"""An API describes itself in an `HttpApi`, and is given the `Service`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from starlette.responses import Response

from tenuto.core.errors import TenutoError
from tenuto.server.bodies import GenerationRequest
from tenuto.server.config import Config
from tenuto.server.errors import plain_error
from tenuto.server.metrics import Metrics
from tenuto.server.replies import Object
from tenuto.server.requests.delivery import TranscriptResponse
from tenuto.server.requests.tracker import RequestTracker
from tenuto.server.residents import Residents
from tenuto.store import Store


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

    async def answer(self, body: GenerationRequest) -> Response:
        """Starts the generations of a request, and returns what will deliver them."""
        request = await self.requests.start(body)
        return TranscriptResponse(request, self.config.heartbeat_seconds, body.stream, None)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
