"""OpenAI's routes for text: /v1/chat/completions and /v1/completions."""

from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter
from pydantic import Field, StrictInt, model_validator
from starlette.responses import Response

from tenuto.errors import SettingsError
from tenuto.loaded import LoadedModel
from tenuto.reply import Reply
from tenuto.server.bodies import Body, Generating, MessageList
from tenuto.server.config import MAX_CHOICES
from tenuto.server.openapi import EVENTS
from tenuto.server.service import Served
from tenuto.settings import SettingsChanges

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
_THINKING = {"none": False, "minimal": False, "xhigh": "max"}

router = APIRouter(prefix="/v1")


class Schema(Body):
    schema_: Annotated[dict[str, Any], Field(alias="schema")] = {}


class Format(Schema):
    """Chat wraps a schema in `json_schema`, and /v1/responses does not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    @property
    def setting(self) -> Any:
        schema = (self.json_schema or self).schema_
        return None if self.type == "text" else schema or "json"


class Reasoning(Body):
    effort: Effort | None = None


class StreamOptions(Body):
    include_usage: bool = False


class OpenAi(Generating):
    repetition_penalty: float | None = None  # vLLM's name
    reasoning: Reasoning = Reasoning()
    reasoning_effort: Effort | None = None

    def changes(self, choice: int = 0) -> SettingsChanges:
        penalty = self.repetition_penalty or self.repeat_penalty
        return super().changes(choice) | SettingsChanges(repeat_penalty=penalty)

    def settings(self, model: LoadedModel, choice: int) -> Any:
        """OpenAI's defaults stand in for Ollama's, but not for what the model recommends."""
        defaults = {k: v for k, v in _DEFAULTS.items() if k not in model.recommended}
        return defaults | {k: v for k, v in self.changes(choice).items() if v is not None}

    @property
    def think(self) -> Any:
        effort = self.reasoning_effort or self.reasoning.effort
        return effort and _THINKING.get(effort, effort)


class _Completion(OpenAi):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: int | None = None
    response_format: Format = Format()
    stream_options: StreamOptions = StreamOptions()

    def changes(self, choice: int = 0) -> SettingsChanges:
        own = SettingsChanges(max_tokens=self.max_tokens, format=self.response_format.setting)
        return super().changes(choice) | own


class Chat(_Completion):
    messages: MessageList
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    tools: list[dict[str, Any]] = []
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
            think=self.think,
            **self.chat_options(),
            **self.settings(model, choice),
        )


class Completion(_Completion):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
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
