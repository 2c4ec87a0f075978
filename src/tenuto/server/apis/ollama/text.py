"""/api/chat and /api/generate: the replies, the requests, and then the routes."""

import asyncio
from abc import abstractmethod
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Request
from pydantic import Field, model_validator
from starlette.responses import Response

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError, TenutoError
from tenuto.core.events import Result, Text, ToolCall
from tenuto.core.settings import SettingsChanges
from tenuto.server.bodies import Count, GenerationRequest, MessageList, Objects, Tokens, lenient
from tenuto.server.catalog import find_entry
from tenuto.server.errors import Json, plain_error
from tenuto.server.replies import LINES, NO_TEXT, Object, ReplyFormat, json_line, logprobs, present
from tenuto.server.service import Service, ServiceDep
from tenuto.server.waiting import while_connected

router = APIRouter(prefix="/api")


class OllamaReply(ReplyFormat):
    """One JSON object a line, in which empty fields are left out."""

    media_type = "application/x-ndjson"

    def chunk(self, choice: int, chunk: Text = NO_TEXT, **fields: object) -> str:
        return json_line(self._object(chunk) | fields)

    def ending(self) -> str:
        return json_line(self._object(NO_TEXT) | self._summary())

    def failure(self, error: TenutoError) -> str:
        return json_line(plain_error(error))

    def whole(self) -> Object:
        return self._object(self.transcript.as_one_chunk()) | self._summary()

    @abstractmethod
    def _content(self, chunk: Text) -> Object: ...

    def _object(self, chunk: Text) -> Object:
        head = {"model": self.spec.model, "created_at": _timestamp(), **self._content(chunk)}
        entries = [
            present(**entry) | {"token": entry["token"], "logprob": entry["logprob"]}
            for entry in logprobs(chunk.logprobs)
        ]
        return head | {"done": False} | present(logprobs=entries) | self._tell_preview()

    def _summary(self) -> Object:
        """Clients divide by the durations, so none is zero."""
        transcript, result = self.transcript, self.transcript.results[0]
        return {
            "done": True,
            "done_reason": result.finish_reason,
            "total_duration": _nanoseconds(transcript.total_seconds),
            "load_duration": _nanoseconds(transcript.load_seconds),
            "prompt_eval_count": transcript.usage().prompt,
            "prompt_eval_duration": _nanoseconds(result.timings.prompt_ms / 1000),
            "eval_count": len(result.tokens),
            "eval_duration": _nanoseconds(_writing_seconds(result, transcript.total_seconds)),
            **self._extensions(),
        }


class OllamaChatReply(OllamaReply):
    name = "ollama.chat"
    _calls = 0  # sent so far

    def _content(self, chunk: Text) -> Object:
        more = present(thinking=chunk.thinking, tool_calls=list(map(self._call, chunk.tool_calls)))
        return {"message": {"role": "assistant", "content": chunk.text, **more}}

    def _call(self, call: ToolCall) -> Object:
        function = {"index": self._calls, "name": call.name, "arguments": dict(call.arguments)}
        self._calls += 1
        return {"id": call.id, "function": function}


class OllamaGenerateReply(OllamaReply):
    name = "ollama.generate"

    def _content(self, chunk: Text) -> Object:
        return {"response": chunk.text, **present(thinking=chunk.thinking)}

    def _summary(self) -> Object:
        result, summary = self.transcript.results[0], super()._summary()
        prompt = self.transcript.prompts.get(0)  # None, if an earlier server read it
        if self.spec.details["raw"] or result.mixed_ids or not prompt or min(prompt) < 0:
            return summary
        return summary | {"context": prompt + result.tokens}


class OllamaRequest(GenerationRequest):
    stream: bool = True
    num_predict: Count | None = None
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None

    @property
    def limit(self) -> int | None:
        """To Ollama, every `num_predict` that is not positive means no limit."""
        return None if self.num_predict is None else self.num_predict or -1

    def changes(self, choice: int = 0) -> SettingsChanges:
        return super().changes() | SettingsChanges(format=self.format or None)

    def options_for(self, model: LoadedModel) -> dict[str, Any]:
        """In Ollama, a model that can think does so unless it is told not to."""
        options: dict[str, Any] = self.chat_options()
        is_said = self.think is not None or options["chat_template_kwargs"]
        return options if is_said or not model.can_think else options | {"think": True}


class OllamaChatRequest(OllamaRequest):
    reply_format = OllamaChatReply

    messages: MessageList = []
    tools: Objects = []
    tool_choice: str | dict[str, Any] | None = None

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        messages = list(map(_message, self.messages))
        return model.chat(messages, **self.options_for(model), **self.changes())


class OllamaGenerateRequest(OllamaRequest):
    reply_format = OllamaGenerateReply

    prompt: str = ""
    system: str = ""
    context: Tokens = []
    raw: bool = False
    suffix: str = ""
    template: Annotated[str, Field(max_length=2**18)] = ""
    images: list[Any] = []

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.raw and (self.template or self.system or self.context):
            raise SettingsError("raw mode does not support template, system, or context")
        if self.images and (self.raw or self.suffix):
            raise SettingsError("images need the chat template. Leave out raw and suffix.")
        return self

    def details(self) -> dict[str, Any]:
        return {"raw": self.raw or bool(self.suffix)} | super().details()

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        if self.raw or self.suffix:
            return model.complete(self.prompt, suffix=self.suffix or None, **self.changes())
        options: dict[str, Any] = self.options_for(model) | {"system": self.system or None}
        if self.template:
            options |= {"template": self.template, "think": self.think}
        message = {"role": "user", "content": self.prompt, "images": self.images}
        return model.chat([message], after=self.context, **options, **self.changes())


@router.post("/chat", responses=LINES)
async def chat(body: OllamaChatRequest, service: ServiceDep, request: Request) -> Response:
    if body.messages:
        return await service.answer(body)
    return await _load(body, service, request, {"message": {"role": "assistant", "content": ""}})


@router.post("/generate", responses=LINES)
async def generate(body: OllamaGenerateRequest, service: ServiceDep, request: Request) -> Response:
    if body.prompt or body.suffix or body.images:
        return await service.answer(body)
    return await _load(body, service, request, {"response": ""})


async def _load(
    body: OllamaRequest, service: Service, request: Request, empty: dict[str, Any]
) -> Response:
    """A request without text loads its model or team, or with a `keep_alive` of 0, unloads it."""
    residents, context = service.residents, body.num_ctx or None

    async def load() -> None:
        team = {"draft": body.draft, "cascade": body.cascade}
        with await residents.lease_by_name(body.model, team, body.keep_alive, context):
            pass

    if unloading := body.keep_alive == 0:
        await residents.stop(await asyncio.to_thread(find_entry, service.store, body.model))
    else:
        await while_connected(request.receive, load())
    ending = {"done": True, "done_reason": "unload" if unloading else "load"}
    return Json({"model": body.model, "created_at": _timestamp(), **empty, **ending})


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """Ollama's clients leave out what is empty."""
    message = {"content": ""} | lenient(given)
    if isinstance(role := message.get("role"), str):
        message["role"] = role.lower()
    return message


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _writing_seconds(result: Result, total_seconds: float) -> float:
    """Clients compute the speed as `eval_count` over this. The first token came with the prompt,
    so its time is estimated from the others, up to the time that the whole answer took."""
    speed = result.timings.predicted_per_second
    return min(len(result.tokens) / speed, total_seconds) if speed else 0


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))
