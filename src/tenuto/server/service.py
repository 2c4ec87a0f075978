"""What all routes share."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.responses import Response

from tenuto.core.errors import SettingsError
from tenuto.core.settings import Settings
from tenuto.server.bodies import GenerationRequest
from tenuto.server.config import Config
from tenuto.server.metrics import Metrics
from tenuto.server.replies import ReplyFormat
from tenuto.server.requests.delivery import TranscriptResponse
from tenuto.server.requests.dispatch import Dispatcher
from tenuto.server.requests.spec import RequestSpec
from tenuto.server.requests.tracked import TrackedRequest
from tenuto.server.requests.tracker import RequestTracker
from tenuto.server.residents import Residents
from tenuto.store import Store, teams


class Service:
    def __init__(self, config: Config, formats: Mapping[str, type[ReplyFormat]]) -> None:
        self.config, self._formats = config, formats
        self.store = Store(names_only=True)
        self.residents = Residents(config)
        self.dispatcher = Dispatcher(self.store, self.residents)
        self.metrics = Metrics()
        self.requests = RequestTracker(config, self.dispatcher, formats, self.metrics.record)

    async def answer(self, body: GenerationRequest) -> Response:
        """Starts the generations of a request, and returns what will deliver them."""
        if body.pause_after_chunk and body.choices > 1:
            raise SettingsError("pause_after_chunk needs a single choice. Leave out n.")
        changes: Mapping[str, Any] = body.changes()
        Settings().updated(changes)  # a mistake should not wait for a model to load
        spec = RequestSpec(
            id=body.generation_id or secrets.token_hex(16),
            model=body.model,
            reply_format=body.reply_format.name,
            details=body.details(),
            choices=body.choices,
            chunking=body.chunking or ("phrase" if body.pause_after_chunk else "token"),
            pause_after_chunk=body.pause_after_chunk,
            progress=body.return_progress,
            context=body.num_ctx or None,
            team={name: changes[name] for name in teams.SETTINGS if name in changes},
        )
        named = body.generation_id is not None
        request = await self.requests.start(spec, body.begin, body.keep_alive, named=named)
        return self.deliver(request, stream=body.stream)

    def deliver(
        self, request: TrackedRequest, *, stream: bool, offset: int | None = None
    ) -> Response:
        """Sends a request's answer to one client, in the format of the API that began it."""
        reply = self._formats[request.spec.reply_format](request.spec)
        heartbeat_seconds = self.config.heartbeat_seconds
        return TranscriptResponse(request, reply, heartbeat_seconds, stream=stream, offset=offset)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
