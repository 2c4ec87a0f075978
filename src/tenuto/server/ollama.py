"""Ollama's routes for text: /api/chat and /api/generate."""

import asyncio
from typing import Any, Literal, Self

from fastapi import APIRouter, Request
from pydantic import model_validator
from starlette.responses import Response

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError
from tenuto.core.settings import SettingsChanges
from tenuto.server.bodies import Count, Generating, MessageList, Objects, Tokens, lenient
from tenuto.server.dialects.ollama import timestamp
from tenuto.server.errors import Json
from tenuto.server.openapi import LINES
from tenuto.server.service import Served, Service
from tenuto.server.waiting import while_connected

router = APIRouter(prefix="/api")


class _Ollama(Generating):
    stream: bool = True
    num_predict: Count | None = None
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None

    def changes(self, choice: int = 0) -> SettingsChanges:
        """To Ollama, every `num_predict` that is not positive means no limit."""
        limit = self.num_predict
        return super().changes() | SettingsChanges(
            max_tokens=None if limit is None else limit if limit > 0 else -1,
            format=self.format or None,
            logprobs=self.logprobs,
        )


class Chat(_Ollama):
    messages: MessageList = []
    tools: Objects = []
    tool_choice: str | dict[str, Any] | None = None

    def begin(self, model: LoadedModel, _: int) -> Reply:
        return model.chat(
            list(map(_message, self.messages)),
            tools=self.tools or None,
            tool_choice=self.tool_choice,
            think=self.think,
            **self.chat_options(),
            **self.changes(),
        )


class Generate(_Ollama):
    prompt: str = ""
    system: str = ""
    context: Tokens = []
    raw: bool = False
    suffix: str = ""
    template: str = ""
    images: list[Any] = []

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.raw and (self.template or self.system or self.context):
            raise SettingsError("raw mode does not support template, system, or context")
        if self.images:
            raise SettingsError("The request holds images, but Tenuto reads only text.")
        if self.suffix:
            raise SettingsError("Tenuto cannot insert before a suffix. Write the prompt with raw.")
        if self.template:
            raise SettingsError("Tenuto does not run Go templates. Write the prompt with raw.")
        return self

    def begin(self, model: LoadedModel, _: int) -> Reply:
        if self.raw:
            return model.complete(self.prompt, **self.changes())
        return model.chat(
            self.prompt,
            system=self.system or None,
            after=self.context,
            think=self.think,
            **self.chat_options(),
            **self.changes(),
        )


@router.post("/chat", responses=LINES)
async def chat(body: Chat, service: Served, request: Request) -> Response:
    if body.messages:
        return await service.answer(body, body.begin, "ollama.chat", body.details())
    return await _load(body, service, request, {"message": {"role": "assistant", "content": ""}})


@router.post("/generate", responses=LINES)
async def generate(body: Generate, service: Served, request: Request) -> Response:
    if body.prompt:
        return await service.answer(body, body.begin, "ollama.generate", body.details(raw=body.raw))
    return await _load(body, service, request, {"response": ""})


async def _load(
    body: _Ollama, service: Service, request: Request, empty: dict[str, Any]
) -> Response:
    """A request without text loads its model or team, or with a `keep_alive` of 0, unloads it."""
    launcher, residents = service.launcher, service.residents

    async def load() -> None:
        team = {"draft": body.draft, "cascade": body.cascade}
        entry, cast = await asyncio.to_thread(launcher.find_team, body.model, team)
        with await residents.lease(entry, body.keep_alive, body.num_ctx or None, cast):
            pass

    if unloading := body.keep_alive == 0:
        await residents.stop(await launcher.find(body.model))
    else:
        await while_connected(request.receive, load())
    ending = {"done": True, "done_reason": "unload" if unloading else "load"}
    return Json({"model": body.model, "created_at": timestamp(), **empty, **ending})


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """Ollama's clients leave out what is empty."""
    message = {"content": ""} | lenient(given)
    if isinstance(role := message.get("role"), str):
        message["role"] = role.lower()
    return message
