"""OpenAI's completions, of chat and of text, as server-sent events."""

import json
from abc import abstractmethod
from collections import Counter
from dataclasses import asdict
from typing import ClassVar

from tenuto import __version__
from tenuto.core.errors import TenutoError
from tenuto.core.events import PromptProgress, Result, Text, ToolCall
from tenuto.server.dialects.dialect import (
    Dialect,
    Object,
    as_chunk,
    extensions,
    finite,
    logprobs,
    present,
    says_something,
)
from tenuto.server.errors import dumps, openai_error
from tenuto.server.terms import Outcome, Terms

HEARTBEAT = ": keep-alive\n\n"

_NOTHING = Text("", ())


def arguments(call: ToolCall) -> str:
    return json.dumps(dict(call.arguments), ensure_ascii=False)


class _OpenAi(Dialect):
    media_type = "text/event-stream"
    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, terms: Terms) -> None:
        super().__init__(terms)
        self._sent = Counter[int]()  # of each choice: calls in a chat, characters in a text

    def text(self, choice: int, chunk: Text) -> str:
        return self._event([self._delta(choice, chunk)]) if says_something(chunk) else ""

    def progress(self, choice: int, progress: PromptProgress) -> str:
        return self._event([self._delta(choice, _NOTHING)], prompt_progress=asdict(progress))

    def heartbeat(self) -> str:
        return HEARTBEAT

    def ending(self, outcome: Outcome) -> str:
        events = [
            self._event([self._delta(n, _NOTHING) | _finish(result)], **extensions(outcome, n))
            for n, result in enumerate(outcome.results)
        ]
        if self.terms.details["usage"]:
            usage = self._usage(outcome)
            events.append(self._event([], usage=usage, **extensions(outcome)))
        return "".join(events) + "data: [DONE]\n\n"

    def failure(self, error: TenutoError) -> str:
        return f"data: {dumps(openai_error(error))}\n\n"

    def whole(self, outcome: Outcome) -> Object:
        choices = [
            self._choice(choice, as_chunk(result)) | _finish(result)
            for choice, result in enumerate(outcome.results)
        ]
        more = {"choices": choices, "usage": self._usage(outcome)}
        return self._head(self.whole_kind) | more | extensions(outcome)

    @abstractmethod
    def _choice(self, choice: int, whole: Text) -> Object: ...

    def _delta(self, choice: int, chunk: Text) -> Object:
        return self._choice(choice, chunk)

    def _preview_chunk(self, choice: int) -> str:
        return self._event([self._delta(choice, _NOTHING)])

    def _head(self, kind: str) -> Object:
        return {
            "id": f"{self.prefix}-{self.terms.id}",
            "object": kind,
            "created": int(self.terms.created),
            "model": self.terms.model,
            "system_fingerprint": f"tenuto-{__version__}",
        }

    def _event(self, choices: list[Object], **more: object) -> str:
        """Of one choice, or at the very end, of none."""
        more |= self._tell_preview(choices[0]["index"] if choices else 0)
        return f"data: {dumps(self._head(self.chunk_kind) | {'choices': choices} | more)}\n\n"

    def _usage(self, outcome: Outcome) -> Object:
        """A prompt counts once, however many answers it gets."""
        firsts = outcome.usages[:: self.terms.details["n"]]
        read, cached = sum(one.prompt for one in firsts), sum(one.cached for one in firsts)
        written = sum(one.answer for one in outcome.usages)
        thought = sum(one.thinking for one in outcome.usages)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }


class Chat(_OpenAi):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> str:
        first = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return "".join(self._event([{"index": n} | first]) for n in range(self.terms.choices))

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


class Completion(_OpenAi):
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


def _finish(result: Result) -> Object:
    """OpenAI has no reason for a cancel. "length" is its one for an answer that is not whole."""
    if result.finish_reason == "cancelled":
        return {"finish_reason": "length", "cancelled": True}
    called = result.tool_calls and result.finish_reason == "stop"
    return {"finish_reason": "tool_calls" if called else result.finish_reason}
