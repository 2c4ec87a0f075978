"""Tenuto's own routes for a generation that has begun: look, pause, resume, attach and cancel."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from starlette.responses import Response

from tenuto.server import stubs
from tenuto.server.bodies import Body
from tenuto.server.delivery import Delivery
from tenuto.server.errors import Json, message_of
from tenuto.server.openapi import EITHER
from tenuto.server.service import Served
from tenuto.server.ticket import Ticket

router = APIRouter(prefix="/api/generations")


class Pausing(Body):
    release: Literal["compute", "memory"] = "compute"


class Resuming(Body):
    pause_after_chunk: bool | None = None


@router.get("")
async def list_generations(service: Served) -> Response:
    """An id lets its holder read and steer an answer, so only its first characters are shown."""
    listed = [
        {
            "id": ticket.terms.id[:6],
            "model": ticket.terms.model,
            "state": ticket.state,
            "on_disk": ticket.on_disk,
            "tokens": _status(ticket)["tokens"],
            "created": ticket.terms.created,
        }
        for ticket in await service.tickets.unfinished()
    ]
    return Json({"generations": listed})


@router.get("/{generation_id}")
async def look(generation_id: str, service: Served) -> Response:
    return Json(_status(await service.tickets.find(generation_id)))


@router.post("/{generation_id}/pause")
async def pause(generation_id: str, service: Served, body: Pausing | None = None) -> Response:
    ticket = await service.tickets.find(generation_id)
    await (ticket.release() if body and body.release == "memory" else ticket.pause())
    return Json(_status(ticket))


@router.post("/{generation_id}/resume")
async def resume(generation_id: str, service: Served, body: Resuming | None = None) -> Response:
    ticket = await service.tickets.find(generation_id)
    if ticket.on_disk:
        service.tickets.check_open()
    await ticket.resume(body.pause_after_chunk if body else None)
    return Json(_status(ticket))


@router.get("/{generation_id}/stream", response_class=Response, responses=EITHER)
async def attach(
    generation_id: str, service: Served, offset: Annotated[int, Query(ge=0)] = 0
) -> Response:
    ticket = await service.tickets.find(generation_id)
    return Delivery(ticket, service.config.heartbeat_seconds, stream=True, offset=offset)


@router.delete("/{generation_id}")
async def cancel(generation_id: str, service: Served) -> Response:
    try:
        ticket = await service.tickets.find(generation_id)
    except stubs.DamagedStubError:
        ticket = service.tickets.without_record(generation_id)
    ticket.cancel()
    await ticket.ended()
    return Json(_status(ticket))


def _status(ticket: Ticket) -> dict[str, Any]:
    chunks, error = list(ticket.transcript.chunks()), ticket.transcript.error
    return {
        "state": ticket.state,
        "text": "".join(chunk.text for chunk in chunks),
        "tokens": sum(len(chunk.tokens) for chunk in chunks),
    } | ({"error": message_of(error)} if error else {})
