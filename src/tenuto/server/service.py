"""What all routes share."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.responses import Response

from tenuto.core.errors import SettingsError
from tenuto.core.settings import Settings
from tenuto.server.bodies import Generating
from tenuto.server.config import Config
from tenuto.server.delivery import Delivery
from tenuto.server.launch import Begin, Launcher
from tenuto.server.metrics import Metrics
from tenuto.server.residents import Residents
from tenuto.server.terms import Terms
from tenuto.server.tickets import Tickets
from tenuto.store import Store, teams


class Service:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.store = Store(names_only=True)
        self.residents = Residents(config)
        self.launcher = Launcher(self.store, self.residents)
        self.metrics = Metrics()
        self.tickets = Tickets(config, self.launcher, self.metrics.record)

    async def answer(
        self,
        body: Generating,
        begin: Begin,
        dialect: str,
        details: Mapping[str, Any] | None = None,
        choices: int = 1,
    ) -> Response:
        """Starts the generations of a request, and returns what will deliver them."""
        if body.pause_after_chunk and choices > 1:
            raise SettingsError("pause_after_chunk needs a single choice. Leave out n.")
        changes: Mapping[str, Any] = body.changes()
        Settings().updated(changes)  # a mistake should not wait for a model to load
        terms = Terms(
            id=body.generation_id or secrets.token_hex(16),
            model=body.model,
            dialect=dialect,
            details=details or {},
            choices=choices,
            chunking=body.chunking or ("phrase" if body.pause_after_chunk else "token"),
            pause_after_chunk=body.pause_after_chunk,
            progress=body.return_progress,
            context=body.num_ctx or None,
            team={name: changes[name] for name in teams.SETTINGS if name in changes},
        )
        named = body.generation_id is not None
        ticket = await self.tickets.start(terms, begin, body.keep_alive, named=named)
        return Delivery(ticket, self.config.heartbeat_seconds, stream=body.stream)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
