"""How Ollama's and OpenAI's APIs ask for a streamed chat, and what their chunks say."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tenuto.core.events import FinishReason, Text
from tenuto.core.messages import Message

# What a chunk says: its text, why the answer ended if it has, and some of the fields of `Timings`.
Piece: TypeAlias = tuple[Text, FinishReason | None, Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Ollama:
    context: int | None
    keep_alive: float | str | None
    path: str = "/api/chat"

    def message(self, message: Message) -> dict[str, Any]:
        images = [image.url.partition(",")[2] for image in message.images]
        return message.as_dict() | (
            {"content": message.content, "images": images} if images else {}
        )

    def fields(self, settings: dict[str, Any], think: bool | str | None) -> dict[str, Any]:
        options = settings | {"num_ctx": self.context}
        options["num_predict"] = options.pop("max_tokens", None)
        fields = {"format": options.pop("format", None), "keep_alive": self.keep_alive}
        return _given(fields | {"think": think, "options": _given(options)})

    def read(self, chunk: Mapping[str, Any]) -> Piece:
        message = chunk.get("message") or {}
        timings = {
            "prompt_n": chunk.get("prompt_eval_count"),
            "prompt_ms": chunk.get("prompt_eval_duration", 0) / 1e6 or None,
            "predicted_n": chunk.get("eval_count"),
            "predicted_ms": chunk.get("eval_duration", 0) / 1e6 or None,
        }
        reason = _finish_reason(chunk.get("done_reason")) if chunk.get("done") else None
        text = Text(message.get("content") or "", (), thinking=message.get("thinking") or "")
        return text, reason, timings


@dataclass(frozen=True, slots=True)
class OpenAI:
    path: str

    def message(self, message: Message) -> dict[str, Any]:
        return message.as_dict()

    def fields(self, settings: dict[str, Any], think: bool | str | None) -> dict[str, Any]:
        """Settings that OpenAI lacks go by llama-server's names, which are ours."""
        fields = settings | {"stream_options": {"include_usage": True}}
        if fields.get("max_tokens") == -1:
            del fields["max_tokens"]
        if (schema := fields.pop("format", None)) == "json":
            fields["response_format"] = {"type": "json_object"}
        elif schema is not None:
            named = {"name": "answer", "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        efforts: dict[object, str] = {True: "medium", False: "none"}
        return _given(fields | {"reasoning_effort": efforts.get(think, think)})

    def read(self, chunk: Mapping[str, Any]) -> Piece:
        choice, usage = (chunk.get("choices") or [{}])[0], chunk.get("usage") or {}
        delta, reason = choice.get("delta") or {}, choice.get("finish_reason")
        counts = {
            "prompt_n": usage.get("prompt_tokens"),
            "predicted_n": usage.get("completion_tokens"),
        }
        thinking = delta.get("reasoning") or delta.get("reasoning_content") or ""
        text = Text(delta.get("content") or "", (), thinking=thinking)
        return text, _finish_reason(reason) if reason else None, chunk.get("timings") or counts


def _finish_reason(reason: object) -> FinishReason:
    return "length" if reason == "length" else "stop"


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
