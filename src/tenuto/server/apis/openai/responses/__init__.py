"""The routes of /v1/responses."""

from fastapi import APIRouter
from starlette.responses import Response

from tenuto.core.errors import SettingsError, concerning
from tenuto.server.apis.openai.common import UnknownResponseError
from tenuto.server.apis.openai.responses.request import ResponsesRequest
from tenuto.server.apis.openai.responses.stored import KEEP_HOURS, StoredResponse, StoredResponses
from tenuto.server.config import MAX_MESSAGES
from tenuto.server.errors import HttpError, Json
from tenuto.server.replies import EVENTS
from tenuto.server.requests.delivery import TranscriptResponse
from tenuto.server.service import Service, ServiceDep

_KEPT = (
    f"A response is kept for up to {KEEP_HOURS} hours, and until the server stops. "
    "Send the whole conversation as input."
)

router = APIRouter(prefix="/v1/responses")


@router.post("", responses=EVENTS)
async def respond(body: ResponsesRequest, service: ServiceDep) -> Response:
    request = await service.requests.start(_continued(body, service))
    if body.store:
        service.own(StoredResponses).add(request, body.items)
    return TranscriptResponse(request, service.config.heartbeat_seconds, body.stream, offset=None)


@router.post("/input_tokens")
async def count_input(body: ResponsesRequest, service: ServiceDep) -> Response:
    count, kind = _continued(body, service).count, {"object": "response.input_tokens"}
    return await service.ask(
        body, body.num_ctx, lambda model: kind | {"input_tokens": count(model)}
    )


@router.get("/{response_id}")
async def retrieve(response_id: str, service: ServiceDep) -> Response:
    return Json(_stored(response_id, service).response)


@router.delete("/{response_id}")
async def delete_response(response_id: str, service: ServiceDep) -> Response:
    _stored(response_id, service)
    service.own(StoredResponses).delete(response_id)
    return Json({"id": response_id, "object": "response", "deleted": True})


def _continued(body: ResponsesRequest, service: Service) -> ResponsesRequest:
    if body.previous_response_id:
        if not (earlier := service.own(StoredResponses).get(body.previous_response_id)):
            with concerning("previous_response_id"):
                raise UnknownResponseError(f"previous_response_id is unknown. {_KEPT}")
        body.input = earlier.items + body.items
        if len(body.items) > MAX_MESSAGES:
            raise SettingsError(f"The conversation has over {MAX_MESSAGES} items. Begin a new one.")
    return body


def _stored(response_id: str, service: Service) -> StoredResponse:
    if stored := service.own(StoredResponses).get(response_id):
        return stored
    raise HttpError(404, f"There is no such response. {_KEPT}")
