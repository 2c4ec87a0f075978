"""Starts a generation for `tenuto.connect`, streams its events, and saves it."""

import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, cast
from weakref import WeakKeyDictionary

from fastapi import APIRouter
from pydantic import model_validator
from starlette.responses import Response

from tenuto.api.control import Control
from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError, TenutoError
from tenuto.core.events import Done, Notice, Preview, PromptProgress, Text
from tenuto.core.files import writing
from tenuto.core.settings import Settings, SettingsChanges
from tenuto.engine.saving.file import read_saved, write_saved
from tenuto.formats import wire
from tenuto.server.apis.native.errors import native_error
from tenuto.server.bodies import (
    GenerationRequest,
    MessageList,
    Objects,
    Tokens,
    check_team,
)
from tenuto.server.errors import HttpError
from tenuto.server.openapi import LINES, sends
from tenuto.server.replies import Object, ReplyFormat, json_line
from tenuto.server.requests.spec import Outcome
from tenuto.server.requests.tracked import TrackedRequest
from tenuto.server.service import ServiceDep
from tenuto.server.waiting import in_daemon

_BYTES = "application/octet-stream"

router = APIRouter(prefix="/api")

# A request lets go of its controls at its end, and a reply can be saved after that.
_first_controls = WeakKeyDictionary[TrackedRequest, list[Control]]()


class NativeReply(ReplyFormat):
    """The library's events, one a line, so that nothing is lost on the way."""

    name = "tenuto"
    media_type = "application/x-ndjson"

    def notice(self, notice: Notice) -> str:
        return json_line(wire.encode(notice))

    def text(self, choice: int, chunk: Text) -> str:
        self._told[choice] = Preview(self._told[choice]).after(chunk.text).text
        return json_line(wire.encode(chunk))

    def progress(self, choice: int, progress: PromptProgress) -> str:
        return json_line(wire.encode(progress))

    def heartbeat(self) -> str:
        return "\n"

    def ending(self, outcome: Outcome) -> str:
        return json_line(self.whole(outcome))

    def failure(self, error: TenutoError) -> str:
        return json_line({"event": "Failed", **native_error(error)})

    def whole(self, outcome: Outcome) -> Object:
        return wire.encode(Done(outcome.results[0]))

    def _preview_chunk(self, choice: int) -> str:
        self._told[choice] = self.previews[choice]
        return json_line(wire.encode(Preview(self._told[choice])))


class NativeRequest(GenerationRequest):
    """The arguments of `chat`, or with `prompt`, of `complete`."""

    reply_format = NativeReply

    stream: bool = True
    return_progress: bool = True
    settings: dict[str, Any] = {}
    prompt: str | Tokens | None = None
    messages: MessageList | None = None
    system: str | None = None
    tools: Objects | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    think: bool | str | None = None

    _controls: list[Control] = []  # of the generations that `begin` has started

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
        return changes | SettingsChanges(preview=changes["preview"] and self.stream)

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        reply = self._ask(model)
        self._controls.append(reply.control)
        return reply

    def _ask(self, model: LoadedModel) -> Reply:
        changes = self.changes()
        if self.prompt is not None:
            return model.complete(self.prompt, **changes)
        return model.chat(
            self.messages or (),
            system=self.system,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            think=self.think,
            **self.chat_options(),
            **changes,
        )


@router.post("/generations", responses=LINES)
async def start(body: NativeRequest, service: ServiceDep) -> Response:
    body.generation_id = body.generation_id or secrets.token_hex(16)
    response = await service.answer(body)
    _first_controls[await service.requests.find(body.generation_id)] = body._controls
    return response


@router.get("/generations/{generation_id}/saved", response_class=Response, responses=sends(_BYTES))
async def saved(generation_id: str, service: ServiceDep) -> Response:
    """A file for `tenuto.restore`. It has no KV state, and does not say where the weights are."""
    request = await service.requests.find(generation_id)
    await request.started()
    source: Control | Path
    if request.submission and 0 in request.submission.replies:
        source = request.submission.replies[0].control
    elif request.on_disk and 0 in request.files:
        source = request.files[0]
    elif controls := _first_controls.get(request):
        source = controls[0]
    else:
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
