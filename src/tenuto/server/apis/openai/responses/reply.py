"""A response, whole or as events."""

from collections.abc import Mapping
from itertools import count
from time import time
from typing import Any

from tenuto.core.errors import TenutoError
from tenuto.core.events import Text, ToolCall
from tenuto.server.apis.openai.common import (
    arguments,
    openai_error,
)
from tenuto.server.apis.openai.responses.tools import Tools, echoed
from tenuto.server.errors import status_of
from tenuto.server.replies import NO_TEXT, Object, ReplyFormat, logprobs, sse
from tenuto.server.requests.transcript import RequestSpec, Transcript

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


class ResponsesReply(ReplyFormat):
    """A list of items (reasoning, text, calls), each of which is opened, filled and closed.

    A heartbeat is an event too, since Codex gives up after five minutes of mere comments.
    """

    name = "openai.response"
    media_type = "text/event-stream"

    def __init__(self, spec: RequestSpec, transcript: Transcript) -> None:
        super().__init__(spec, transcript)
        self._items: list[Object] = []
        self._part: Object | None = None  # the last item's, while that is open
        self._numbers = count()
        self._echo, self._tools = _echo(spec.details), Tools(spec.details["tools"])

    def opening(self) -> str:
        response = self._response("in_progress")
        return "".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def chunk(self, choice: int, chunk: Text = NO_TEXT, **fields: object) -> str:
        if chunk is NO_TEXT:  # an empty delta would open a message, and the answer may have none
            response: Object = self._response("in_progress") | {"output": []}
            return self._event("in_progress", response=response, **fields)
        events = self._write("reasoning", chunk.thinking) if chunk.thinking else ""
        if chunk.text:
            events += self._write("message", chunk.text, logprobs=logprobs(chunk.logprobs))
        return events + "".join(map(self._call, chunk.tool_calls))

    def ending(self) -> str:
        status = "completed" if self.transcript.results[0].finish_reason == "stop" else "incomplete"
        closing = "" if self._items else self._write("message", "", logprobs=[])
        closing += self._close(status)
        return closing + self._event(status, response=self._summary())

    def failure(self, error: TenutoError) -> str:
        """A response's own error has a fixed list of codes, and the event before it takes any."""
        told = openai_error(error)["error"]
        event = self._event("error", **{k: told[k] for k in ("code", "message", "param")})
        code = "invalid_prompt" if status_of(error) == 400 else "server_error"
        failed = {"error": {"code": code, "message": told["message"]}}
        return event + self._event("failed", response=self._response("failed") | failed)

    def whole(self) -> Object:
        self.chunk(0, self.transcript.as_one_chunk())
        self.ending()
        return self._summary()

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

    def _close(self, status: str = "completed") -> str:
        if not (part := self._part):
            return ""
        _, part_event, text_event = _PARTS[self._items[-1]["type"]]
        said = {name: part[name] for name in ("text", "logprobs") if name in part}
        events = self._part_event(f"{text_event}.done", **said)
        events += self._part_event(f"{part_event}.done", part=part)
        self._part = None
        return events + self._done(status)

    def _call(self, call: ToolCall) -> str:
        is_custom, named = self._tools.origin(call.name)
        if is_custom:
            events = self._add("ctc", type="custom_tool_call", call_id=call.id, **named, input="")
            text = self._items[-1]["input"] = str(call.arguments.get("input", ""))
            events += self._item_event("custom_tool_call_input.delta", delta=text)
            return (
                events + self._item_event("custom_tool_call_input.done", input=text) + self._done()
            )
        events = self._add("fc", type="function_call", call_id=call.id, **named, arguments="")
        text = self._items[-1]["arguments"] = arguments(call)
        events += self._item_event("function_call_arguments.delta", delta=text)
        events += self._item_event(
            "function_call_arguments.done", name=named["name"], arguments=text
        )
        return events + self._done()

    def _add(self, prefix: str, **fields: object) -> str:
        events, index = self._close(), len(self._items)
        item = {"id": f"{prefix}_{self.spec.id}_{index}", "status": "in_progress", **fields}
        self._items.append(item)
        return events + self._event("output_item.added", output_index=index, item=item)

    def _done(self, status: str = "completed") -> str:
        item = self._items[-1]
        item["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part_event(self, kind: str, **fields: object) -> str:
        parts = _PARTS[self._items[-1]["type"]][0]
        return self._item_event(kind, **{f"{parts}_index": 0}, **fields)

    def _item_event(self, kind: str, **fields: object) -> str:
        where = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(kind, **where, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        kind = kind if kind == "error" else f"response.{kind}"
        fields |= self._tell_preview()
        event = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return f"event: {kind}\n{sse(event)}"

    def _response(self, status: str) -> Object:
        return {
            "id": f"resp_{self.spec.id}",
            "object": "response",
            "created_at": int(self.spec.created),
            "status": status,
            "model": self.spec.model,
            "output": self._items,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **_CONSTANT,
            **self._echo,
        }

    def _summary(self) -> Object:
        result, usage = self.transcript.results[0], self.transcript.usage()
        cut = result.finish_reason == "length"
        return self._response(_STATUSES[result.finish_reason]) | {
            "completed_at": int(time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {
                    "cached_tokens": usage.cached,
                    "cache_write_tokens": usage.prompt - usage.cached,  # all that is read is kept
                },
                "output_tokens": usage.answer,
                "output_tokens_details": {"reasoning_tokens": usage.thinking},
                "total_tokens": usage.prompt + usage.answer,
            },
            **self._extensions(),
        }


def _echo(details: Mapping[str, Any]) -> Object:
    """What a response repeats of its request: in OpenAI's form, however loosely that was sent."""
    echo = {name: value for name, value in details.items() if name != "preview"}
    echo["tools"] = list(filter(None, map(echoed, details["tools"])))
    if (choice := details["tool_choice"]) not in ("auto", "none", "required"):
        named = (echoed(choice) if isinstance(choice, dict) else None) or {}
        is_list = isinstance(choice, dict) and choice.keys() == {"type", "mode", "tools"}
        forced = {key: named[key] for key in ("type", "name") if named}
        echo["tool_choice"] = choice if is_list else forced or "auto"
    if (wanted := details["text"]["format"])["type"] == "json_schema":
        echo["text"] = {"format": {"name": "response", "schema": {}} | wanted}
    return echo
