"""OpenAI's responses: a list of items (reasoning, text, calls), each opened, filled and closed."""

from dataclasses import asdict
from itertools import count
from time import time

from tenuto.errors import TenutoError
from tenuto.events import PromptProgress, Text, ToolCall
from tenuto.server.dialects.dialect import Dialect, Object, as_chunk, extensions, logprobs
from tenuto.server.dialects.openai import HEARTBEAT, arguments
from tenuto.server.errors import dumps, message_of
from tenuto.server.terms import Outcome, Terms

_STATUSES = {"stop": "completed", "length": "incomplete", "cancelled": "cancelled"}
# For each kind of item that holds text: its list of parts, and the names of their events.
_PARTS = {
    "message": ("content", "content_part", "output_text"),
    "reasoning": ("summary", "reasoning_summary_part", "reasoning_summary_text"),
}
_CONSTANT: Object = {
    **dict.fromkeys(("previous_response_id", "max_tool_calls", "reasoning")),
    **dict.fromkeys(("prompt_cache_key", "safety_identifier")),
    "store": False,
    "background": False,
    "metadata": {},
    "service_tier": "default",
}


class Responses(Dialect):
    media_type = "text/event-stream"

    def __init__(self, terms: Terms) -> None:
        super().__init__(terms)
        self._items: list[Object] = []
        self._part: Object | None = None  # the last item's, while that is open
        self._numbers = count()

    def opening(self) -> str:
        response = self._response("in_progress")
        return "".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def text(self, choice: int, chunk: Text) -> str:
        events = self._write("reasoning", chunk.thinking) if chunk.thinking else ""
        if chunk.text:
            events += self._write("message", chunk.text, logprobs=logprobs(chunk.logprobs))
        return events + "".join(map(self._call, chunk.tool_calls))

    def progress(self, choice: int, progress: PromptProgress) -> str:
        return self._in_progress(prompt_progress=asdict(progress))

    def heartbeat(self) -> str:
        return HEARTBEAT

    def ending(self, outcome: Outcome) -> str:
        closing = ("" if self._items else self._write("message", "", logprobs=[])) + self._close()
        response = self._summary(outcome)
        kind = "completed" if response["status"] == "completed" else "incomplete"
        return closing + self._event(kind, response=response)

    def failure(self, error: TenutoError) -> str:
        failed = {"error": {"code": "server_error", "message": message_of(error)}}
        return self._event("failed", response=self._response("failed") | failed)

    def whole(self, outcome: Outcome) -> Object:
        self.text(0, as_chunk(outcome.results[0]))
        self.ending(outcome)
        return self._summary(outcome)

    def _preview_chunk(self, choice: int) -> str:
        """An empty delta would have to open a message, and the answer may turn out to have none."""
        return self._in_progress()

    def _in_progress(self, **fields: object) -> str:
        response: Object = self._response("in_progress") | {"output": []}
        return self._event("in_progress", response=response, **fields)

    def _write(self, kind: str, delta: str, **more: list[Object]) -> str:
        events = "" if self._part and self._items[-1]["type"] == kind else self._open(kind)
        assert self._part
        self._part["text"] += delta
        for name, values in more.items():
            self._part[name] += values
        return events + self._part_event(f"{_PARTS[kind][2]}.delta", delta=delta, **more)

    def _open(self, kind: str) -> str:
        parts, part_event, _ = _PARTS[kind]
        if kind == "message":
            events = self._add("msg", type=kind, role="assistant", content=[])
            self._part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            events = self._add("rs", type=kind, summary=[])
            self._part = {"type": "summary_text", "text": ""}
        self._items[-1][parts].append(self._part)
        return events + self._part_event(f"{part_event}.added", part=self._part)

    def _close(self) -> str:
        if not (part := self._part):
            return ""
        _, part_event, text_event = _PARTS[self._items[-1]["type"]]
        said = {name: part[name] for name in ("text", "logprobs") if name in part}
        events = self._part_event(f"{text_event}.done", **said)
        events += self._part_event(f"{part_event}.done", part=part)
        self._part = None
        return events + self._done()

    def _call(self, call: ToolCall) -> str:
        events = self._add(
            "fc", type="function_call", call_id=call.id, name=call.name, arguments=""
        )
        text = self._items[-1]["arguments"] = arguments(call)
        events += self._item_event("function_call_arguments.delta", delta=text)
        events += self._item_event("function_call_arguments.done", name=call.name, arguments=text)
        return events + self._done()

    def _add(self, prefix: str, **fields: object) -> str:
        events, index = self._close(), len(self._items)
        item = {"id": f"{prefix}_{self.terms.id}_{index}", "status": "in_progress", **fields}
        self._items.append(item)
        return events + self._event("output_item.added", output_index=index, item=item)

    def _done(self) -> str:
        item = self._items[-1]
        item["status"] = "completed"
        return self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part_event(self, kind: str, **fields: object) -> str:
        parts = _PARTS[self._items[-1]["type"]][0]
        return self._item_event(kind, **{f"{parts}_index": 0}, **fields)

    def _item_event(self, kind: str, **fields: object) -> str:
        where = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(kind, **where, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        fields |= self._tell_preview()
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: {event['type']}\ndata: {dumps(event)}\n\n"

    def _response(self, status: str) -> Object:
        return {
            "id": f"resp_{self.terms.id}",
            "object": "response",
            "created_at": int(self.terms.created),
            "status": status,
            "model": self.terms.model,
            "output": self._items,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **_CONSTANT,
            **{name: value for name, value in self.terms.details.items() if name != "preview"},
        }

    def _summary(self, outcome: Outcome) -> Object:
        result, read = outcome.results[0], len(outcome.prompts[0])
        cut = result.finish_reason == "length"
        return self._response(_STATUSES[result.finish_reason]) | {
            "completed_at": int(time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": min(read, result.timings.cache_n)},
                "output_tokens": len(result.tokens),
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + len(result.tokens),
            },
            **extensions(result),
        }
