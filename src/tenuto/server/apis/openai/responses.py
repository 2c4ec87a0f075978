"""/v1/responses, without stored state: each request holds its whole conversation."""

from collections.abc import Iterator, Mapping
from itertools import count
from time import time
from typing import Any, Literal, Self

from pydantic import model_validator

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError, TenutoError, concerning
from tenuto.core.events import Text, ToolCall
from tenuto.core.settings import SettingsChanges
from tenuto.server.apis.openai.common import (
    HEARTBEAT,
    OpenAiRequest,
    OutputSchema,
    arguments,
    openai_error,
)
from tenuto.server.bodies import Body, Count, MessageList, Objects
from tenuto.server.errors import dumps, status_of
from tenuto.server.replies import NO_TEXT, Object, ReplyFormat, logprobs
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
_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "tools"}
_HOSTED = (
    "_search_call",
    "_interpreter_call",
    "_shell_call",
    "_shell_call_output",
    "mcp_call",
    "mcp_list_tools",
)
_USUAL = {
    "temperature": 1,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_logprobs": 0,
}


class ResponsesReply(ReplyFormat):
    """A list of items (reasoning, text, calls), each of which is opened, filled and closed."""

    name = "openai.response"
    media_type = "text/event-stream"

    def __init__(self, spec: RequestSpec, transcript: Transcript) -> None:
        super().__init__(spec, transcript)
        self._items: list[Object] = []
        self._part: Object | None = None  # the last item's, while that is open
        self._numbers = count()
        self._echo = _echo(spec.details)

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

    def heartbeat(self) -> str:
        return HEARTBEAT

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
        events = self._add(
            "fc", type="function_call", call_id=call.id, name=call.name, arguments=""
        )
        text = self._items[-1]["arguments"] = arguments(call)
        events += self._item_event("function_call_arguments.delta", delta=text)
        events += self._item_event("function_call_arguments.done", name=call.name, arguments=text)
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
        return f"event: {kind}\ndata: {dumps(event)}\n\n"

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


class TextOptions(Body):
    format: OutputSchema = OutputSchema()


class ResponsesRequest(OpenAiRequest):
    reply_format = ResponsesReply

    input: str | MessageList
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: TextOptions = TextOptions()
    tools: Objects = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []
    previous_response_id: Any = None
    conversation: Any = None
    background: bool = False
    prompt: Any = None
    truncation: Literal["auto", "disabled"] | None = None

    @model_validator(mode="after")
    def _stateless(self) -> Self:
        for name in ("previous_response_id", "conversation", "background", "prompt"):
            if getattr(self, name):
                raise SettingsError(
                    f"{name} needs stored state, and Tenuto keeps none. "
                    "Send the whole conversation as input."
                )
        self.truncate = self.truncation == "auto" if self.truncation else self.truncate
        return self

    def changes(self, choice: int = 0) -> SettingsChanges:
        return super().changes(choice) | SettingsChanges(
            max_tokens=self.max_output_tokens,
            format=self.text.format.setting,
            logprobs="message.output_text.logprobs" in self.include,
        )

    def details(self) -> dict[str, Any]:
        """A response repeats these fields of its request."""
        details = self.model_dump(include=_ECHOED) | {
            name: usual if (given := getattr(self, name)) is None else given
            for name, usual in _USUAL.items()
        }
        details["text"] = {"format": self.text.format.model_dump()}
        details["truncation"] = "auto" if self.truncate else "disabled"
        return details | super().details()

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        messages = self.input if isinstance(self.input, str) else _messages(self.input)
        return self.chat(model, choice, messages, self.instructions)


@concerning("messages")
def _messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One turn of the assistant is several items here: its reasoning, its text and its calls."""
    messages: list[dict[str, Any]] = []
    for message in map(_message, items):
        last = messages[-1] if messages else {}
        if last.get("role") == message["role"] == "assistant" and not (
            last["content"] and message["content"]
        ):
            calls = last.get("tool_calls", []) + message.get("tool_calls", [])
            last |= {name: value for name, value in message.items() if value}
            last |= {"tool_calls": calls} if calls else {}
        else:
            messages.append(message)
    return messages


def _message(item: dict[str, Any]) -> dict[str, Any]:
    match item:
        case {"type": "function_call" | "custom_tool_call", "name": _}:
            call = {"id": item.get("call_id"), "type": "function", "function": item}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": call_id}:
            return {"role": "tool", "content": item.get("output"), "tool_call_id": call_id}
        case {"type": str(kind)} if kind.endswith(_HOSTED):  # a tool that another server ran
            return {"role": "assistant", "content": ""}
        case {"type": "reasoning"}:
            return {"role": "assistant", "content": "", "thinking": "".join(_thoughts(item))}
        case {"role": role, "content": content} if item.get("type", "message") == "message":
            return {"role": role, "content": content}
    raise SettingsError(
        f"An input item of type {item.get('type')!r:.40} is incomplete, or not a message, "
        "reasoning, function_call or function_call_output."
    )


def _thoughts(item: dict[str, Any]) -> Iterator[str]:
    parts = item.get("content") or item.get("summary")
    for part in parts if isinstance(parts, list) else ():
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            yield part["text"]


def _echo(details: Mapping[str, Any]) -> Object:
    """What a response repeats of its request: in OpenAI's form, however loosely that was sent."""
    echo = {name: value for name, value in details.items() if name != "preview"}
    echo["tools"] = list(filter(None, map(_function, details["tools"])))
    if (choice := details["tool_choice"]) not in ("auto", "none", "required"):
        named = _function(choice) if isinstance(choice, dict) else None
        echo["tool_choice"] = {"type": "function", "name": named["name"]} if named else "auto"
    if (wanted := details["text"]["format"])["type"] == "json_schema":
        echo["text"] = {"format": {"name": "response", "schema": {}} | wanted}
    return echo


def _function(tool: Object) -> Object | None:
    """None for any other kind of tool."""
    match tool:
        case {"function": {"name": str()} as function} | ({"name": str()} as function):
            kinds = {"name": str, "description": str, "parameters": dict, "strict": bool}
            kept = {
                k: function[k] for k, kind in kinds.items() if isinstance(function.get(k), kind)
            }
            return {"type": "function", "parameters": None, "strict": None} | kept
    return None
