"""Tenuto's own routes for a generation that has begun: look, pause, resume, attach and cancel."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from starlette.responses import Response

from tenuto.server.bodies import Body
from tenuto.server.errors import Json, message_of
from tenuto.server.openapi import EITHER
from tenuto.server.requests import paused
from tenuto.server.requests.tracked import TrackedRequest
from tenuto.server.service import ServiceDep

router = APIRouter(prefix="/api/generations")


class PauseRequest(Body):
    release: Literal["compute", "memory"] = "compute"


class ResumeRequest(Body):
    pause_after_chunk: bool | None = None


@router.get("")
async def list_generations(service: ServiceDep) -> Response:
    """An id lets its holder read and steer an answer, so only its first characters are shown."""
    listed = [
        {
            "id": request.spec.id[:6],
            "model": request.spec.model,
            "state": request.state,
            "on_disk": request.on_disk,
            "tokens": _status(request)["tokens"],
            "created": request.spec.created,
        }
        for request in await service.requests.unfinished()
    ]
    return Json({"generations": listed})


@router.get("/{generation_id}")
async def look(generation_id: str, service: ServiceDep) -> Response:
    return Json(_status(await service.requests.find(generation_id)))


@router.post("/{generation_id}/pause")
async def pause(
    generation_id: str, service: ServiceDep, body: PauseRequest | None = None
) -> Response:
    request = await service.requests.find(generation_id)
    await (request.release() if body and body.release == "memory" else request.pause())
    return Json(_status(request))


@router.post("/{generation_id}/resume")
async def resume(
    generation_id: str, service: ServiceDep, body: ResumeRequest | None = None
) -> Response:
    request = await service.requests.find(generation_id)
    if request.on_disk:
        service.requests.check_open()
    await request.resume(body.pause_after_chunk if body else None)
    return Json(_status(request))


@router.get("/{generation_id}/stream", response_class=Response, responses=EITHER)
async def attach(
    generation_id: str, service: ServiceDep, offset: Annotated[int, Query(ge=0)] = 0
) -> Response:
    request = await service.requests.find(generation_id)
    return service.deliver(request, stream=True, offset=offset)


@router.delete("/{generation_id}")
async def cancel(generation_id: str, service: ServiceDep) -> Response:
    try:
        request = await service.requests.find(generation_id)
    except paused.DamagedRecordError:
        request = service.requests.without_record(generation_id)
    request.cancel()
    await request.ended()
    return Json(_status(request))


def _status(request: TrackedRequest) -> dict[str, Any]:
    chunks, error = list(request.transcript.chunks()), request.transcript.error
    return {
        "state": request.state,
        "text": "".join(chunk.text for chunk in chunks),
        "tokens": sum(len(chunk.tokens) for chunk in chunks),
    } | ({"error": message_of(error)} if error else {})
