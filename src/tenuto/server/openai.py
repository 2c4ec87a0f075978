"""OpenAI's routes for text: /v1/chat/completions and /v1/completions."""

from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter
from pydantic import ConfigDict, Field, model_validator
from starlette.responses import Response

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError
from tenuto.core.settings import SettingsChanges
from tenuto.server.bodies import Body, Count, Generating, MessageList, Objects, Texts, Tokens
from tenuto.server.config import MAX_CHOICES
from tenuto.server.openapi import EVENTS
from tenuto.server.service import Served

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "default", "auto", ""]

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
_THINKING = {"none": False, "minimal": False, "xhigh": "max"} | dict.fromkeys(
    ("default", "auto", "")
)

router = APIRouter(prefix="/v1")


class Format(Body):
    """Chat has its schema in `json_schema.schema`, and /v1/responses in `schema`."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"] = "text"

    @property
    def setting(self) -> Any:
        """A model finds the schema in either, and in the ways that people get them wrong."""
        if self.type == "text" and ("type" in self.model_fields_set or not self.model_extra):
            return None
        kind = {} if self.type == "text" else {"type": self.type}
        return kind | (self.model_extra or {})


class Reasoning(Body):
    effort: Effort | None = None


class StreamOptions(Body):
    include_usage: bool = False


class OpenAi(Generating):
    truncate: bool = False  # OpenAI's clients expect an error, and shorten the history themselves
    repetition_penalty: float | None = None  # vLLM's name
    reasoning: Reasoning = Reasoning()
    reasoning_effort: Effort | None = None

    def changes(self, choice: int = 0) -> SettingsChanges:
        changes = super().changes(choice)
        if self.repetition_penalty:
            changes["repeat_penalty"] = self.repetition_penalty
        return changes

    def settings(self, model: LoadedModel, choice: int) -> Any:
        """OpenAI's defaults stand in for Ollama's, but not for what the model recommends."""
        defaults = {k: v for k, v in _DEFAULTS.items() if k not in model.recommended}
        return defaults | {k: v for k, v in self.changes(choice).items() if v is not None}

    def think(self, model: LoadedModel) -> Any:
        """Agents send an effort whatever the model, so for one that cannot think it is void."""
        effort = self.reasoning_effort or self.reasoning.effort or ""
        return _THINKING.get(effort, effort) if model.can_think else None


class _Completion(OpenAi):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    response_format: Format = Format()
    stream_options: StreamOptions = StreamOptions()

    def changes(self, choice: int = 0) -> SettingsChanges:
        own = SettingsChanges(max_tokens=self.max_tokens, format=self.response_format.setting)
        return super().changes(choice) | own


class Chat(_Completion):
    messages: MessageList
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    tools: Objects = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = []
    functions: list[Any] = []
    web_search_options: None = None

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.functions:
            raise SettingsError("functions has been replaced by tools. Send those.")
        return self

    def changes(self, choice: int = 0) -> SettingsChanges:
        changes = super().changes(choice) | SettingsChanges(logprobs=self.logprobs)
        if self.max_completion_tokens is not None:
            changes["max_tokens"] = self.max_completion_tokens
        return changes

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        return model.chat(
            self.messages,
            tools=self.tools or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            think=self.think(model),
            **self.chat_options(),
            **self.settings(model, choice),
        )


class Completion(_Completion):
    prompt: str | Texts | Tokens | Annotated[list[Tokens], Field(fail_fast=True)]
    logprobs: int | None = None
    best_of: int | None = None
    echo: Literal[False] = False
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise SettingsError("Tenuto does not rank answers for best_of. Ask for n of them.")
        if self.n * len(self.prompts) > MAX_CHOICES:
            raise SettingsError(f"A request gets at most {MAX_CHOICES} answers. Split it.")
        return self

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        return list(self.prompt) if several else [self.prompt]

    def changes(self, choice: int = 0) -> SettingsChanges:
        own = SettingsChanges(logprobs=self.logprobs is not None, top_logprobs=self.logprobs)
        return super().changes(choice % self.n) | own

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        return model.complete(self.prompts[choice // self.n], **self.settings(model, choice))


@router.post("/chat/completions", responses=EVENTS)
async def chat(body: Chat, service: Served) -> Response:
    details = body.details(usage=body.stream_options.include_usage, n=body.n)
    return await service.answer(body, body.begin, "openai.chat", details, body.n)


@router.post("/completions", responses=EVENTS)
async def complete(body: Completion, service: Served) -> Response:
    details = body.details(usage=body.stream_options.include_usage, n=body.n)
    choices = body.n * len(body.prompts)
    return await service.answer(body, body.begin, "openai.completion", details, choices)
