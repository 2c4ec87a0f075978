"""Ollama's routes that change which models there are, and the progress of those that are slow."""

import asyncio
import hashlib
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from pydantic import Field
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tenuto.core.errors import (
    LimitError,
    ModelNotFoundError,
    SettingsError,
    StorageError,
    TenutoError,
    UnsupportedModelError,
)
from tenuto.core.events import Notice, Progress, Report
from tenuto.server.apis.ollama.models import NamedRequest
from tenuto.server.bodies import Body, MessageList
from tenuto.server.errors import (
    FAILURE,
    HttpError,
    Json,
    expected,
    log,
    no_such_model,
    plain_error,
    reason_of,
)
from tenuto.server.replies import LINES, Object, json_line, present
from tenuto.server.service import Service, ServiceDep
from tenuto.server.waiting import in_daemon, while_connected
from tenuto.store import Store
from tenuto.store.definition import Definition
from tenuto.store.entry import OTHER_PROGRAMS
from tenuto.store.paused import NeededError

MAX_TASKS = 16

Digest = Annotated[str, Path(json_schema_extra={"pattern": "^sha256:[0-9a-f]{64}$"})]

_UPLOAD: dict[str, Any] = {"requestBody": {"content": {"application/octet-stream": {}}}}
_SUCCESS: Object = {"status": "success"}
_task_slots = threading.BoundedSemaphore(MAX_TASKS)

router = APIRouter()


class NoticeLog(list[str]):
    """A `Report` that logs the store's notices, and keeps their texts for the reply."""

    def __call__(self, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            log.info("%r", event.text)
            self.append(event.text)


class ProgressResponse(Response):
    """Runs `work(report=...)` in a thread, and streams its progress, or sends only its outcome.

    If the client leaves, the next report raises, and so ends it.
    """

    def __init__(
        self, work: Callable[..., object], opening: str, stream: bool, heartbeat_seconds: float
    ) -> None:
        super().__init__()
        self._work, self._opening = work, {"status": opening}
        self._stream, self._heartbeat_seconds = stream, heartbeat_seconds
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[Object | TenutoError] = asyncio.Queue()
        self._left = False
        self._notices = NoticeLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _task_slots.acquire(blocking=False):
            raise LimitError(f"{MAX_TASKS} models are being pulled or created. Try again later.")
        in_daemon(partial(copy_context().run, self._run))  # which has the request's id, for the log
        try:
            await while_connected(receive, self._deliver(scope, receive, send))
        finally:
            self._left = True

    def _run(self) -> None:
        try:
            self._work(report=self._report)
            self._tell({"status": "writing manifest"})
            self._tell(_SUCCESS)
        except ClientDisconnect:
            pass
        except Exception as error:
            self._tell(expected(error))
        finally:
            _task_slots.release()

    def _report(self, event: Progress | Notice) -> None:
        self._notices(event)
        if self._left:
            raise ClientDisconnect
        self._tell({"status": event.text} if isinstance(event, Notice) else _progress_line(event))

    def _tell(self, news: Object | TenutoError) -> None:
        with suppress(RuntimeError):  # the server has ended
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A failure before the first line is raised, and so gets its own status."""
        line = await self._next(self._opening)
        if self._stream:
            lines = StreamingResponse(self._lines(scope, line), media_type="application/x-ndjson")
            return await lines.stream_response(send)
        while line is not _SUCCESS:
            line = await self._next(line)
        return await Json(_SUCCESS | present(notices=self._notices))(scope, receive, send)

    async def _lines(self, scope: Scope, line: Object) -> AsyncIterator[str]:
        yield json_line(self._opening) + json_line(line)
        try:
            while line is not _SUCCESS:
                yield json_line(line := await self._next(line))
        except TenutoError as error:
            scope[FAILURE] = reason_of(error)
            yield json_line(plain_error(error))

    async def _next(self, last: Object) -> Object:
        """While nothing happens the last line is repeated, so that no client times out."""
        news: Object | TenutoError = last
        with suppress(TimeoutError):
            async with asyncio.timeout(self._heartbeat_seconds):
                news = await self._news.get()
        if isinstance(news, TenutoError):
            raise news
        return news


class PullRequest(NamedRequest):
    stream: bool = True


class CreateRequest(PullRequest):
    base: Annotated[str, Field(alias="from")] = ""
    files: Annotated[dict[str, str], Field(max_length=1024)] = {}
    quantize: str = ""
    quantization: str = ""  # its former name
    system: str = ""
    template: str = ""
    renderer: str = ""
    parameters: dict[str, Any] = {}
    messages: MessageList = []
    license: str | list[str] = ""
    adapters: Annotated[dict[str, str], Field(max_length=1024)] = {}
    draft_files: dict[str, str] = {}

    def definition(self) -> Definition:
        text = self.license if isinstance(self.license, str) else "\n".join(self.license)
        return Definition(
            system=self.system or None,
            template=self.template or None,
            renderer=self.renderer or None,
            parameters=self.parameters,
            messages=self.messages or None,
            license=text or None,
            adapter=self.adapters or None,
        )


class CopyRequest(Body):
    source: str
    destination: str


class DeleteRequest(NamedRequest):
    force: bool = False


@router.post("/api/pull", responses=LINES)
async def pull(body: PullRequest, service: ServiceDep) -> Response:
    work = partial((await _store(service)).pull, body.model)
    return ProgressResponse(work, "pulling manifest", body.stream, service.config.heartbeat_seconds)


@router.post("/api/create", responses=LINES)
async def create(body: CreateRequest, service: ServiceDep) -> Response:
    if body.draft_files:
        raise UnsupportedModelError(
            "Tenuto takes no draft_files. Create a model of them, and give its name as the "
            "parameter 'draft'."
        )
    if bool(body.base) == bool(body.files):
        raise SettingsError("Give either 'from', a model's name, or 'files', its uploaded blobs.")
    store = await _store(service)

    def work(report: Report) -> None:
        base, quant = body.base or body.files, body.quantize or body.quantization or None
        store.create(body.model, base, body.definition(), quant=quant, report=report)

    return ProgressResponse(work, "creating model", body.stream, service.config.heartbeat_seconds)


@router.post("/api/copy", response_class=Response)
async def copy(body: CopyRequest, service: ServiceDep) -> Response:
    store, notices = await _store(service), NoticeLog()

    def work() -> None:
        if not (store.find(body.source) or store.trash.read(body.source)):
            raise _not_found(body.source)
        store.copy(body.source, body.destination, notices)

    await asyncio.to_thread(work)
    return _reply(notices)


@router.delete("/api/delete", response_class=Response)
async def delete(body: DeleteRequest, service: ServiceDep) -> Response:
    """Answers under way go on to their end. It takes `force` if a paused one needs the model."""
    store, entry, notices = await _store(service), None, NoticeLog()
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
    return _reply(notices)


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
    return Response(status_code=201)


async def _store(service: Service) -> Store:
    """The server's store, told which models its paused answers need."""
    names = await service.paused_models()
    return Store(service.store.home, names_only=True, paused_on_server=lambda: names)


def _reply(notices: list[str]) -> Response:
    """Without notices it is empty, as Ollama's is."""
    return Json({"notices": notices}) if notices else Response()


def _not_found(name: str) -> ModelNotFoundError:
    return ModelNotFoundError(f"{no_such_model(name)}. /api/tags lists those that there are.")


def _progress_line(progress: Progress) -> Object:
    """Clients draw a bar for each digest, so each stage gets one of its own."""
    digest = hashlib.sha256(progress.task.encode(errors="replace")).hexdigest()
    status = f"pulling {digest[:12]}" if progress.task.startswith("Downloading") else progress.task
    line = {"status": status, "digest": f"sha256:{digest}"}
    return line | present(total=progress.total_bytes) | {"completed": progress.done_bytes}
