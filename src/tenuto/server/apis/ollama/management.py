"""Ollama's routes that change which models there are."""

import asyncio
from contextlib import ExitStack, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from pydantic import Field
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from tenuto.core.errors import (
    ModelNotFoundError,
    SettingsError,
    StorageError,
    UnsupportedModelError,
)
from tenuto.core.events import Notice, Progress, Report, ignore
from tenuto.server.apis.ollama.models import NamedRequest
from tenuto.server.apis.ollama.progress import ProgressResponse
from tenuto.server.bodies import Body, MessageList
from tenuto.server.errors import HttpError, Json, log, no_such_model
from tenuto.server.openapi import LINES
from tenuto.server.service import Service, ServiceDep
from tenuto.store import Store
from tenuto.store.definition import Definition, jinja_source
from tenuto.store.entry import OTHER_PROGRAMS
from tenuto.store.modelfile import NO_ADAPTERS
from tenuto.store.paused import NeededError
from tenuto.text.template import Template

Digest = Annotated[str, Path(json_schema_extra={"pattern": "^sha256:[0-9a-f]{64}$"})]

_UPLOAD: dict[str, Any] = {"requestBody": {"content": {"application/octet-stream": {}}}}

router = APIRouter()


class PullRequest(NamedRequest):
    stream: bool = True


class CreateRequest(PullRequest):
    base: Annotated[str, Field(alias="from")] = ""
    files: Annotated[dict[str, str], Field(max_length=1024)] = {}
    quantize: str = ""
    quantization: str = ""  # its former name
    system: str = ""
    template: str = ""
    parameters: dict[str, Any] = {}
    messages: MessageList = []
    license: str | list[str] = ""
    adapters: dict[str, str] = {}
    draft_files: dict[str, str] = {}

    def definition(self) -> Definition:
        text = self.license if isinstance(self.license, str) else "\n".join(self.license)
        return Definition(
            system=self.system or None,
            template=self.template or None,
            parameters=self.parameters,
            messages=self.messages or None,
            license=text or None,
        )


class CopyRequest(Body):
    source: str
    destination: str


class DeleteRequest(NamedRequest):
    force: bool = False


class _Notices:
    """A `Report` that logs the store's notices, and keeps them for the reply."""

    def __init__(self, forward: Report = ignore) -> None:
        self._forward = forward
        self._texts: list[str] = []

    def __call__(self, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            log.info("%r", event.text)
            self._texts.append(event.text)
        self._forward(event)

    def reply(self) -> Response:
        """Without any it is empty, as Ollama's is."""
        return Json({"notices": self._texts}) if self._texts else Response()


@router.post("/api/pull", responses=LINES)
async def pull(body: PullRequest, service: ServiceDep) -> Response:
    store = await _store(service)

    def work(report: Report) -> None:
        store.pull(body.model, report=_Notices(report))

    return ProgressResponse(work, "pulling manifest", body.stream, service.config.heartbeat_seconds)


@router.post("/api/create", responses=LINES)
async def create(body: CreateRequest, service: ServiceDep) -> Response:
    if body.adapters:
        raise UnsupportedModelError(NO_ADAPTERS)
    if body.draft_files:
        raise UnsupportedModelError(
            "Tenuto takes no draft_files. Create a model of them, and give its name as the "
            "parameter 'draft'."
        )
    if bool(body.base) == bool(body.files):
        raise SettingsError("Give either 'from', a model's name, or 'files', its uploaded blobs.")
    store = await _store(service)

    def work(report: Report) -> None:
        if source := jinja_source(body.template, ignore):
            Template(source, "The template").check()
        base, quant = body.base or body.files, body.quantize or body.quantization or None
        notices = _Notices(report)
        store.create(body.model, base, body.definition(), quant=quant, report=notices)

    return ProgressResponse(work, "creating model", body.stream, service.config.heartbeat_seconds)


@router.post("/api/copy", response_class=Response)
async def copy(body: CopyRequest, service: ServiceDep) -> Response:
    store, notices = await _store(service), _Notices()

    def work() -> None:
        if not (store.find(body.source) or store.trash.read(body.source)):
            raise _not_found(body.source)
        store.copy(body.source, body.destination, notices)

    await asyncio.to_thread(work)
    return notices.reply()


@router.delete("/api/delete", response_class=Response)
async def delete(body: DeleteRequest, service: ServiceDep) -> Response:
    """Answers under way go on to their end. A model that paused ones need takes `force`."""
    store, entry, notices = await _store(service), None, _Notices()
    with suppress(StorageError):  # a damaged record can be deleted too
        entry = await asyncio.to_thread(store.find, body.model)
    try:
        if not body.force:
            await asyncio.to_thread(store.check_removable, body.model)
        if entry and any(resident.entry.name == entry.name for resident in service.residents.all):
            await service.residents.stop(entry, swapping_out=False)
        await asyncio.to_thread(store.remove, body.model, notices, force=body.force)
    except NeededError as error:
        raise HttpError(409, f'{error} Or send "force": true.') from error
    except ModelNotFoundError:
        if entry:
            raise
        raise _not_found(body.model) from None
    except StorageError as error:
        if entry and entry.owner in OTHER_PROGRAMS:
            raise HttpError(409, str(error)) from error
        raise
    return notices.reply()


@router.head("/api/blobs/{digest}", response_class=Response)
def has_blob(digest: Digest, service: ServiceDep) -> Response:
    return Response(status_code=200 if service.store.blobs.has(digest) else 404)


@router.post(
    "/api/blobs/{digest}",
    response_class=Response,
    responses={201: {"description": "New"}},
    openapi_extra=_UPLOAD,
)
async def upload_blob(digest: Digest, request: Request, service: ServiceDep) -> Response:
    blobs = service.store.blobs
    try:
        if blobs.has(digest):
            async for _ in request.stream():  # a client that is still sending hears no reply
                pass
            return Response()
        with ExitStack() as upload:
            size_bytes = int(request.headers.get("content-length", 0))
            write = upload.enter_context(blobs.receiving(digest, size_bytes))
            async for chunk in request.stream():
                await asyncio.to_thread(write, chunk)
            await asyncio.to_thread(upload.pop_all().close)  # it waits for the disk
    except ClientDisconnect:
        return Response(status_code=499)
    return Response(status_code=201)


async def _store(service: Service) -> Store:
    """The server's store, told which models its paused answers need."""
    requests = await service.requests.unfinished()
    names = [request.spec.model for request in requests if request.state == "paused"]
    return Store(service.store.home, names_only=True, paused_on_server=lambda: names)


def _not_found(name: str) -> ModelNotFoundError:
    return ModelNotFoundError(f"{no_such_model(name)}. /api/tags lists those that there are.")
