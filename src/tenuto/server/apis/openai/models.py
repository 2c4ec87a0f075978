"""/v1/models: which models there are."""

from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from tenuto.formats.header import Header
from tenuto.server.catalog import look_up, modified_at, readable_models, tagged
from tenuto.server.errors import Json
from tenuto.server.service import ServiceDep
from tenuto.store import ModelEntry

router = APIRouter(prefix="/v1")


@router.get("/models")
def models(service: ServiceDep) -> Response:
    found = readable_models(service.store)
    data = [_listing(tagged(entry.name), entry, header) for entry, header in found]
    return Json({"object": "list", "data": data})


@router.get("/models/{name:path}")
def model(name: str, service: ServiceDep) -> Response:
    return Json(_listing(name, *look_up(service.store, name)))


def _listing(name: str, entry: ModelEntry, header: Header) -> dict[str, Any]:
    folders = tagged(entry.name).rpartition(":")[0].split("/")[:-1]
    owner = folders[-1] if folders else "library"
    return {"id": name, "object": "model", "created": int(modified_at(header)), "owned_by": owner}
