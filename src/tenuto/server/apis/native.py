"""Tenuto's own API: the routes of `tenuto.connect`, and steering any generation by its id."""

import asyncio
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal, Self, cast

from fastapi import APIRouter, Query
from pydantic import Field, model_validator
from starlette.responses import Response

from tenuto.api.control import Control
from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError, TenutoError
from tenuto.core.events import Done, Event, Preview, Text
from tenuto.core.files import writing
from tenuto.core.messages import json_value
from tenuto.core.settings import Settings, SettingsChanges
from tenuto.core.team import as_json
from tenuto.engine.prompts import folder
from tenuto.engine.saving.file import read_saved, write_saved
from tenuto.formats import wire
from tenuto.hosting.host import Host
from tenuto.server.bodies import (
    Body,
    Context,
    GenerationRequest,
    LeasingRequest,
    MessageList,
    Objects,
    Tokens,
    check_team,
)
from tenuto.server.config import MAX_TOKENIZE_CHARS
from tenuto.server.errors import HttpError, Json, message_of, without_home
from tenuto.server.replies import EITHER, LINES, NO_TEXT, Object, ReplyFormat, json_line, sends
from tenuto.server.requests import paused
from tenuto.server.requests.delivery import TranscriptResponse
from tenuto.server.requests.tracked import TrackedRequest
from tenuto.server.requests.transcript import NATIVE_FORMAT
from tenuto.server.service import HttpApi, ServiceDep
from tenuto.server.waiting import in_daemon

_BYTES = "application/octet-stream"

router = APIRouter(prefix="/api")


def native_error(error: TenutoError, field: str | None = None) -> Object:
    """Ollama's shape, and what `tenuto.connect` needs to raise the same exception."""
    return wire.encode_error(error) | {"error": without_home(str(error))}


API = HttpApi(("/api/generations", "/api/loaded"), (router,), native_error)


# Starting a generation for `tenuto.connect`, and saving it.


class NativeReply(ReplyFormat):
    """The library's events, one a line, so that nothing is lost on the way."""

    name = NATIVE_FORMAT
    media_type = "application/x-ndjson"

    def event(self, choice: int, event: Event) -> str:
        if isinstance(event, Text):
            self._told[choice] = Preview(self._told[choice]).after(event.text).text
        return json_line(wire.encode(event))

    def heartbeat(self) -> str:
        return "\n"

    def ending(self) -> str:
        return json_line(self.whole())

    def failure(self, error: TenutoError) -> str:
        return json_line({"event": "Failed", **native_error(error)})

    def whole(self) -> Object:
        return wire.encode(Done(self.transcript.results[0]))

    def chunk(self, choice: int, chunk: Text = NO_TEXT, **fields: object) -> str:
        """Only a preview is left to send, since text and progress are events of their own."""
        self._told[choice] = self.previews[choice]
        return json_line(wire.encode(Preview(self._told[choice])))


class NativeRequest(GenerationRequest):
    """The arguments of `chat`, or with `prompt`, of `complete`."""

    reply_format = NativeReply

    stream: bool = True
    return_progress: bool = True
    settings: dict[str, Any] = {}
    prompt: str | Tokens | None = None
    suffix: str | None = None
    files: dict[str, str] | None = None
    messages: MessageList | None = None
    system: str | None = None
    tools: Objects | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    think: bool | str | None = None

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise SettingsError("Give either messages or a prompt.")
        check_team(self.settings.get("cascade"), self.settings.get("specialists"))
        Settings().updated(self.settings)
        return self

    def changes(self, choice: int = 0) -> SettingsChanges:
        given = {name: value for name, value in self.settings.items() if value is not None}
        changes = super().changes() | cast(SettingsChanges, given)
        if self.prepare:
            changes["max_tokens"] = 0
        return changes | SettingsChanges(preview=changes["preview"] and self.stream)

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        if self.prompt is not None:
            return model.complete(
                self.prompt, suffix=self.suffix, files=self.files, **self.changes()
            )
        return model.chat(self.messages or (), **self.chat_options(), **self.changes())


@router.post("/generations", responses=LINES)
async def start(body: NativeRequest, service: ServiceDep) -> Response:
    return await service.answer(body)


@router.get("/generations/{generation_id}/saved", response_class=Response, responses=sends(_BYTES))
async def saved(generation_id: str, service: ServiceDep) -> Response:
    """A file for `tenuto.restore`. It has no KV state, and does not say where the weights are."""
    request = await service.requests.find(generation_id)
    await request.started()
    on_disk = request.files.get(0) if request.on_disk else None
    if not (source := request.controls.get(0) or on_disk or request.saveable):
        raise HttpError(409, "This generation has ended, and can no longer be saved.")
    data = await in_daemon(partial(_portable, source))  # it may have to hash the weights
    return Response(data, media_type=_BYTES)


def _portable(source: Control | Path) -> bytes:
    if isinstance(source, Path):
        stored = read_saved(source)
        origin, sequence = stored.origin, stored.sequence
    else:
        origin, sequence = source.record()
    with writing("a temporary file"), TemporaryDirectory() as folder:
        write_saved(path := Path(folder, "saved"), replace(origin, path=""), sequence, None)
        return path.read_bytes()


# A generation that has begun, in any API: look, pause, resume, attach and cancel.


class PauseRequest(Body):
    release: Literal["compute", "memory"] = "compute"


class ResumeRequest(Body):
    pause_after_chunk: bool | None = None


class InterruptRequest(Body):
    heard: Annotated[int, Field(ge=0)] | None = None  # characters; by default all that were sent


@router.get("/generations")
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


@router.get("/generations/{generation_id}")
async def look(generation_id: str, service: ServiceDep) -> Response:
    return Json(_status(await service.requests.find(generation_id)))


@router.post("/generations/{generation_id}/pause")
async def pause(
    generation_id: str, service: ServiceDep, body: PauseRequest | None = None
) -> Response:
    request = await service.requests.find(generation_id)
    await (request.release() if body and body.release == "memory" else request.pause())
    return Json(_status(request))


@router.post("/generations/{generation_id}/resume")
async def resume(
    generation_id: str, service: ServiceDep, body: ResumeRequest | None = None
) -> Response:
    request = await service.requests.find(generation_id)
    if request.on_disk:
        service.requests.check_open()
    await request.resume(body.pause_after_chunk if body else None)
    return Json(_status(request))


@router.get("/generations/{generation_id}/stream", response_class=Response, responses=EITHER)
async def attach(
    generation_id: str, service: ServiceDep, offset: Annotated[int, Query(ge=0)] = 0
) -> Response:
    request = await service.requests.find(generation_id)
    return TranscriptResponse(request, service.config.heartbeat_seconds, stream=True, offset=offset)


@router.delete("/generations/{generation_id}")
async def cancel(generation_id: str, service: ServiceDep) -> Response:
    try:
        request = await service.requests.find(generation_id)
    except paused.DamagedRecordError:
        request = service.requests.without_record(generation_id)
    request.cancel()
    await request.ended()
    return Json(_status(request))


@router.post("/generations/{generation_id}/interrupt")
async def interrupt(
    generation_id: str, service: ServiceDep, body: InterruptRequest | None = None
) -> Response:
    """Cancels and forgets it, and gives the assistant's message as far as that was heard."""
    request = await service.requests.find(generation_id)
    heard = _status(request)["text"][: body.heard if body else None]
    request.cancel()
    await request.ended()
    service.requests.forget(request)
    return Json({"message": {"role": "assistant", "content": heard.rstrip()}})


def _status(request: TrackedRequest) -> dict[str, Any]:
    chunks, error = list(request.transcript.chunks()), request.transcript.error
    return {
        "state": request.state,
        "text": "".join(chunk.text for chunk in chunks),
        "tokens": sum(len(chunk.tokens) for chunk in chunks),
    } | ({"error": message_of(error)} if error else {})


# What `tenuto.connect` asks of a model besides text.


class ModelRequest(LeasingRequest):
    num_ctx: Context = 0


class TokenizeRequest(ModelRequest):
    text: Annotated[str, Field(max_length=MAX_TOKENIZE_CHARS)]
    markers: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Annotated[Tokens, Field(max_length=MAX_TOKENIZE_CHARS)]


@router.post("/loaded/describe")
async def describe(body: ModelRequest, service: ServiceDep) -> Response:
    return await service.ask(body, body.num_ctx, _description)


@router.post("/loaded/stats")
async def stats(body: ModelRequest, service: ServiceDep) -> Response:
    return await service.ask(body, body.num_ctx, lambda model: asdict(model.stats()))


@router.post("/loaded/tokenize")
async def tokenize(body: TokenizeRequest, service: ServiceDep) -> Response:
    return await service.ask(
        body,
        body.num_ctx,
        lambda model: {"tokens": model.tokenize(body.text, markers=body.markers)},
    )


@router.post("/loaded/detokenize")
async def detokenize(body: DetokenizeRequest, service: ServiceDep) -> Response:
    return await service.ask(
        body, body.num_ctx, lambda model: {"text": model.detokenize(body.tokens)}
    )


@router.delete("/prompt-cache")
async def clear_prompt_cache(service: ServiceDep) -> Response:
    engines = [r.model.engine for r in service.residents.all if isinstance(r.model, Host)]
    await asyncio.gather(*(asyncio.wrap_future(e.call(e.forget_prompts)) for e in engines))
    await asyncio.to_thread(folder.clear)
    return Json({"status": "success"})


def _description(model: LoadedModel) -> dict[str, Any]:
    names = ("name", "system", "context", "threads", "kernels", "exact")
    defaults = json_value(as_json(vars(model.defaults)), "The defaults")
    return {name: getattr(model, name) for name in names} | {"defaults": defaults}
