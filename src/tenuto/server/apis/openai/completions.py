"""/v1/chat/completions and /v1/completions: the replies, and then the requests."""

from abc import abstractmethod
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tenuto import __version__
from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError, TenutoError
from tenuto.core.events import Text
from tenuto.core.settings import SettingsChanges
from tenuto.server.apis.openai.common import (
    OpenAiRequest,
    OutputSchema,
    arguments,
    openai_error,
)
from tenuto.server.bodies import Body, Count, MessageList, Objects, Texts, Tokens
from tenuto.server.config import MAX_CHOICES
from tenuto.server.replies import NO_TEXT, Object, ReplyFormat, finite, logprobs, present, sse
from tenuto.server.requests.transcript import RequestSpec, Transcript


class CompletionReply(ReplyFormat):
    media_type = "text/event-stream"
    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, spec: RequestSpec, transcript: Transcript) -> None:
        super().__init__(spec, transcript)
        self._sent = Counter[int]()  # of each choice: calls in a chat, characters in a text

    def chunk(self, choice: int, chunk: Text = NO_TEXT, **fields: object) -> str:
        return self._event([self._delta(choice, chunk)], **fields)

    def heartbeat(self) -> str:
        return ": keep-alive\n\n"

    def ending(self) -> str:
        events = [
            self._event([self._delta(n, NO_TEXT) | self._finish(n)], **self._extensions(n))
            for n in range(self.spec.choices)
        ]
        if self.spec.details["usage"]:
            events.append(self._event([], usage=self._usage(), **self._extensions()))
        return "".join(events) + "data: [DONE]\n\n"

    def failure(self, error: TenutoError) -> str:
        return sse(openai_error(error))

    def whole(self) -> Object:
        choices = [
            self._choice(n, self.transcript.as_one_chunk(n)) | self._finish(n)
            for n in range(self.spec.choices)
        ]
        more = {"choices": choices, "usage": self._usage()}
        return self._head(self.whole_kind) | more | self._extensions()

    @abstractmethod
    def _choice(self, choice: int, whole: Text) -> Object: ...

    def _delta(self, choice: int, chunk: Text) -> Object:
        return self._choice(choice, chunk)

    def _head(self, kind: str) -> Object:
        return {
            "id": f"{self.prefix}-{self.spec.id}",
            "object": kind,
            "created": int(self.spec.created),
            "model": self.spec.model,
            "system_fingerprint": f"tenuto-{__version__}",
        }

    def _event(self, choices: list[Object], **more: object) -> str:
        """An event has one choice. Only the last, which gives the usage, has none."""
        more |= self._tell_preview(choices[0]["index"] if choices else 0)
        return sse(self._head(self.chunk_kind) | {"choices": choices} | more)

    def _finish(self, choice: int) -> Object:
        """OpenAI has no reason for a cancel. "length" is its one for an answer that is cut off."""
        result = self.transcript.results[choice]
        if result.finish_reason == "cancelled":
            return {"finish_reason": "length", "cancelled": True}
        called = result.tool_calls and result.finish_reason == "stop"
        return {"finish_reason": "tool_calls" if called else result.finish_reason}

    def _usage(self) -> Object:
        """A prompt counts once, however many answers it gets."""
        usages = list(map(self.transcript.usage, range(self.spec.choices)))
        firsts = usages[:: self.spec.details["n"]]
        read, cached = sum(one.prompt for one in firsts), sum(one.cached for one in firsts)
        written = sum(one.answer for one in usages)
        thought = sum(one.thinking for one in usages)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }


class ChatCompletionReply(CompletionReply):
    name = "openai.chat"
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> str:
        first = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return "".join(self._event([{"index": n} | first]) for n in range(self.spec.choices))

    def _choice(self, choice: int, whole: Text) -> Object:
        message = {"role": "assistant", **self._content(choice, whole)}
        return {"index": choice, "message": message, **self._logprobs(whole)}

    def _delta(self, choice: int, chunk: Text) -> Object:
        delta = self._content(choice, chunk)
        return {"index": choice, "delta": delta, **self._logprobs(chunk), "finish_reason": None}

    def _content(self, choice: int, chunk: Text) -> Object:
        """Ollama and vLLM say `reasoning`, and llama-server `reasoning_content`."""
        calls = [
            {
                "id": call.id,
                "index": index,
                "type": "function",
                "function": {"name": call.name, "arguments": arguments(call)},
            }
            for index, call in enumerate(chunk.tool_calls, self._sent[choice])
        ]
        self._sent[choice] += len(calls)
        more = present(reasoning=chunk.thinking, reasoning_content=chunk.thinking, tool_calls=calls)
        return {"content": chunk.text, **more}

    def _logprobs(self, chunk: Text) -> Object:
        return {"logprobs": {"content": logprobs(chunk.logprobs)}} if chunk.logprobs else {}


class TextCompletionReply(CompletionReply):
    name = "openai.completion"
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _choice(self, choice: int, whole: Text) -> Object:
        entries, offsets = whole.logprobs, []
        for entry in entries:
            offsets.append(self._sent[choice])
            self._sent[choice] += sum(byte & 0xC0 != 0x80 for byte in entry.piece)
        table = {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [finite(entry.logprob) for entry in entries],
            "top_logprobs": [
                {top.text: finite(top.logprob) for top in entry.top} for entry in entries
            ],
            "text_offset": offsets,
            **present(models=[entry.model for entry in entries if entry.model]),
        }
        more = {"logprobs": table} if entries else {}
        return {"text": whole.text, "index": choice, **more, "finish_reason": None}


class StreamOptions(Body):
    include_usage: bool = False


class CompletionRequest(OpenAiRequest):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    response_format: OutputSchema = OutputSchema()
    stream_options: StreamOptions = StreamOptions()

    @property
    def choices(self) -> int:
        return self.n

    def details(self) -> dict[str, Any]:
        return {"usage": self.stream_options.include_usage, "n": self.n} | super().details()

    def changes(self, choice: int = 0) -> SettingsChanges:
        return super().changes(choice) | SettingsChanges(format=self.response_format.setting)


class ChatCompletionRequest(CompletionRequest):
    reply_format = ChatCompletionReply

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

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        return self.chat(model, choice, self.messages)


class TextCompletionRequest(CompletionRequest):
    reply_format = TextCompletionReply

    prompt: str | Texts | Tokens | Annotated[list[Tokens], Field(fail_fast=True)]
    logprobs: int | None = None
    best_of: int | None = None
    echo: Literal[False] = False
    suffix: str = ""

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise SettingsError("Tenuto does not rank answers for best_of. Ask for n of them.")
        if self.choices > MAX_CHOICES:
            raise SettingsError(f"A request gets at most {MAX_CHOICES} answers. Split it.")
        return self

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        return list(self.prompt) if several else [self.prompt]

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    def changes(self, choice: int = 0) -> SettingsChanges:
        own = SettingsChanges(logprobs=self.logprobs is not None, top_logprobs=self.logprobs)
        return super().changes(choice % self.n) | own

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        prompt = self.prompts[choice // self.n]
        return model.complete(prompt, suffix=self.suffix or None, **self.settings(model, choice))
