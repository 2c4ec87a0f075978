"""Ollama's replies: one JSON object a line, in which empty fields are left out."""

from abc import abstractmethod
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import count

from tenuto.core.errors import TenutoError
from tenuto.core.events import PromptProgress, Text, ToolCall
from tenuto.server.dialects.dialect import (
    Dialect,
    Object,
    as_chunk,
    extensions,
    logprobs,
    present,
    says_something,
)
from tenuto.server.errors import dumps, ollama_error
from tenuto.server.terms import Outcome, Terms

_NOTHING = Text("", ())


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class _Ollama(Dialect):
    media_type = "application/x-ndjson"

    def text(self, choice: int, chunk: Text) -> str:
        return _line(self._object(chunk)) if says_something(chunk) else ""

    def progress(self, choice: int, progress: PromptProgress) -> str:
        return _line(self._object(_NOTHING) | {"prompt_progress": asdict(progress)})

    def heartbeat(self) -> str:
        return _line(self._object(_NOTHING))

    def ending(self, outcome: Outcome) -> str:
        return _line(self._object(_NOTHING) | self._summary(outcome))

    def failure(self, error: TenutoError) -> str:
        return _line(ollama_error(error))

    def whole(self, outcome: Outcome) -> Object:
        return self._object(as_chunk(outcome.results[0])) | self._summary(outcome)

    @abstractmethod
    def _content(self, chunk: Text) -> Object: ...

    def _preview_chunk(self, choice: int) -> str:
        return _line(self._object(_NOTHING))

    def _object(self, chunk: Text) -> Object:
        head = {"model": self.terms.model, "created_at": timestamp(), **self._content(chunk)}
        entries = [
            present(**entry) | {"token": entry["token"], "logprob": entry["logprob"]}
            for entry in logprobs(chunk.logprobs)
        ]
        return head | {"done": False} | present(logprobs=entries) | self._tell_preview()

    def _summary(self, outcome: Outcome) -> Object:
        """Clients divide by the durations, so none is zero."""
        result, timings = outcome.results[0], outcome.results[0].timings
        return {
            "done": True,
            "done_reason": result.finish_reason,
            "total_duration": _nanoseconds(outcome.total_seconds),
            "load_duration": _nanoseconds(outcome.load_seconds),
            "prompt_eval_count": outcome.usages[0].prompt,
            "prompt_eval_duration": _nanoseconds(timings.prompt_ms / 1000),
            "eval_count": len(result.tokens),
            "eval_duration": _nanoseconds(_writing_seconds(outcome)),
            **extensions(outcome),
        }


class Chat(_Ollama):
    def __init__(self, terms: Terms) -> None:
        super().__init__(terms)
        self._calls = count()

    def _content(self, chunk: Text) -> Object:
        more = present(thinking=chunk.thinking, tool_calls=list(map(self._call, chunk.tool_calls)))
        return {"message": {"role": "assistant", "content": chunk.text, **more}}

    def _call(self, call: ToolCall) -> Object:
        function = {
            "index": next(self._calls),
            "name": call.name,
            "arguments": dict(call.arguments),
        }
        return {"id": call.id, "function": function}


class Generate(_Ollama):
    def _content(self, chunk: Text) -> Object:
        return {"response": chunk.text, **present(thinking=chunk.thinking)}

    def _summary(self, outcome: Outcome) -> Object:
        result = outcome.results[0]
        tokens = (
            ()
            if self.terms.details["raw"] or result.mixed_ids or not outcome.prompts[0]
            else outcome.prompts[0] + result.tokens
        )
        return super()._summary(outcome) | present(context=tokens)


def _writing_seconds(outcome: Outcome) -> float:
    """So that `eval_count` over it is the true speed, though the first token came with the prompt.
    If that was quicker than the others, this is held to the time that the whole answer took."""
    result = outcome.results[0]
    speed = result.timings.predicted_per_second
    return min(len(result.tokens) / speed, outcome.total_seconds) if speed else 0


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))


def _line(value: Object) -> str:
    return dumps(value) + "\n"
