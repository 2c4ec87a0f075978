"""The Python API over HTTP: the routes that `tenuto.connect` uses."""

import secrets
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Self, cast
from weakref import WeakKeyDictionary

from fastapi import APIRouter
from pydantic import Field, model_validator
from starlette.responses import Response

from tenuto.api.control import Control
from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError
from tenuto.core.files import writing
from tenuto.core.messages import json_value
from tenuto.core.settings import Settings, SettingsChanges
from tenuto.core.team import as_json
from tenuto.engine.saving.file import read_saved, write_saved
from tenuto.server.bodies import (
    Body,
    Context,
    Generating,
    KeepAlive,
    MessageList,
    Objects,
    Tokens,
    check_team,
)
from tenuto.server.errors import HttpError, Json
from tenuto.server.openapi import LINES, sends
from tenuto.server.service import Served, Service
from tenuto.server.ticket import Ticket
from tenuto.server.waiting import in_daemon

MAX_TOKENIZE_CHARS = 2**20  # no context bounds this work, and it cannot be stopped

_BYTES = "application/octet-stream"

router = APIRouter(prefix="/api")

# A ticket lets go of its controls at its end, and a reply can be saved after that.
_first_controls = WeakKeyDictionary[Ticket, list[Control]]()


class Start(Generating):
    """The arguments of `chat`, or with `prompt`, of `complete`."""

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

    def begin(self, model: LoadedModel) -> Reply:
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


class Question(Body):
    model: Annotated[str, Field(min_length=1)]
    keep_alive: KeepAlive | None = None
    num_ctx: Context = 0

    async def put(self, service: Service, answer: Callable[[LoadedModel], object]) -> Response:
        """An answer usually follows, so even a `keep_alive` of 0 does not unload the model yet."""
        keep_alive, context = self.keep_alive or None, self.num_ctx or None
        return Json(await service.launcher.using(self.model, answer, keep_alive, context))


class Tokenize(Question):
    text: Annotated[str, Field(max_length=MAX_TOKENIZE_CHARS)]
    markers: bool = False


class Detokenize(Question):
    tokens: Annotated[Tokens, Field(max_length=MAX_TOKENIZE_CHARS)]


@router.post("/generations", responses=LINES)
async def start(body: Start, service: Served) -> Response:
    controls: list[Control] = []

    def begin(model: LoadedModel, _: int) -> Reply:
        reply = body.begin(model)
        controls.append(reply.control)
        return reply

    body.generation_id = body.generation_id or secrets.token_hex(16)
    response = await service.answer(body, begin, "tenuto", body.details())
    _first_controls[await service.tickets.find(body.generation_id)] = controls
    return response


@router.get("/generations/{generation_id}/saved", response_class=Response, responses=sends(_BYTES))
async def saved(generation_id: str, service: Served) -> Response:
    """A file for `tenuto.restore`. It has no KV state, and does not say where the weights are."""
    ticket = await service.tickets.find(generation_id)
    await ticket.started()
    source: Control | Path
    if ticket.launch and 0 in ticket.launch.replies:
        source = ticket.launch.replies[0].control
    elif ticket.on_disk and 0 in ticket.files:
        source = ticket.files[0]
    elif controls := _first_controls.get(ticket):
        source = controls[0]
    else:
        raise HttpError(409, "This generation has ended, and can no longer be saved.")
    data = await in_daemon(partial(_portable, source))  # it may have to hash the weights
    return Response(data, media_type=_BYTES)


@router.post("/loaded/describe")
async def describe(body: Question, service: Served) -> Response:
    return await body.put(service, _description)


@router.post("/loaded/stats")
async def stats(body: Question, service: Served) -> Response:
    return await body.put(service, lambda model: asdict(model.stats()))


@router.post("/loaded/tokenize")
async def tokenize(body: Tokenize, service: Served) -> Response:
    return await body.put(
        service, lambda model: {"tokens": model.tokenize(body.text, markers=body.markers)}
    )


@router.post("/loaded/detokenize")
async def detokenize(body: Detokenize, service: Served) -> Response:
    return await body.put(service, lambda model: {"text": model.detokenize(body.tokens)})


def _description(model: LoadedModel) -> dict[str, Any]:
    names = ("name", "system", "context", "threads", "kernels", "exact")
    defaults = json_value(as_json(vars(model.defaults)), "The defaults")
    return {name: getattr(model, name) for name in names} | {"defaults": defaults}


def _portable(source: Control | Path) -> bytes:
    if isinstance(source, Path):
        stored = read_saved(source)
        origin, sequence = stored.origin, stored.sequence
    else:
        origin, sequence = source.record()
    with writing("a temporary file"), TemporaryDirectory() as folder:
        write_saved(path := Path(folder, "saved"), replace(origin, path=""), sequence, None)
        return path.read_bytes()
