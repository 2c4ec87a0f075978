"""What a response is asked with, and its items as messages."""

from collections.abc import Iterator
from typing import Any, Literal, Self, cast

from pydantic import model_validator

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError, concerning
from tenuto.core.settings import SettingsChanges
from tenuto.server.apis.openai.common import (
    OpenAiRequest,
    OutputSchema,
    plain_roles,
)
from tenuto.server.apis.openai.responses.reply import ResponsesReply
from tenuto.server.apis.openai.responses.tools import Tools, full_name
from tenuto.server.bodies import Body, Count, MessageList, Objects
from tenuto.server.replies import Object

_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "tools"}
_ECHOED |= {"previous_response_id", "store"}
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


class TextOptions(Body):
    format: OutputSchema = OutputSchema()


class ResponsesRequest(OpenAiRequest):
    reply_format = ResponsesReply

    input: str | MessageList = []
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: TextOptions = TextOptions()
    tools: Objects = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []
    previous_response_id: str | None = None
    store: bool = True
    conversation: Any = None
    background: bool = False
    prompt: Any = None
    truncation: Literal["auto", "disabled"] | None = None

    @model_validator(mode="after")
    def _supported(self) -> Self:
        for name in ("conversation", "background", "prompt"):
            if getattr(self, name):
                raise SettingsError(
                    f"{name} is not supported. Send the whole conversation as input, or give a "
                    "previous_response_id."
                )
        if not (self.input or self.previous_response_id):
            raise SettingsError("input is required")
        if isinstance(self.input, str):
            self.input = [{"role": "user", "content": self.input}]
        self.truncate = self.truncation == "auto" if self.truncation else self.truncate
        return self

    @property
    def items(self) -> list[Object]:
        return cast(list[Object], self.input)

    @property
    def limit(self) -> int | None:
        return self.max_output_tokens

    def chat_options(self) -> dict[str, Any]:
        tools = Tools(self.tools)
        own = {"tools": tools.as_functions, "tool_choice": tools.choice(self.tool_choice)}
        return super().chat_options() | own

    def count(self, model: LoadedModel) -> int:
        given = self.chat_options()
        options = {name: given[name] for name in ("tools", "tool_choice", "chat_template_kwargs")}
        messages = plain_roles(_messages(self.items))
        return model.count_tokens(
            messages, system=self.instructions, think=self.think(model), **options
        )

    def changes(self, choice: int = 0) -> SettingsChanges:
        return super().changes(choice) | SettingsChanges(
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
        return self.chat(model, choice, _messages(self.items), self.instructions)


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
            function = item | {"name": full_name(item["name"], item.get("namespace"))}
            if item["type"] == "custom_tool_call":
                function["arguments"] = {"input": item.get("input")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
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
