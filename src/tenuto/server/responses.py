"""OpenAI's /v1/responses, without stored state: each request holds its whole conversation."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from fastapi import APIRouter
from pydantic import model_validator
from starlette.responses import Response

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError, concerning
from tenuto.core.settings import SettingsChanges
from tenuto.server.bodies import Body, Count, MessageList, Objects
from tenuto.server.openai import Format, OpenAi
from tenuto.server.openapi import EVENTS
from tenuto.server.service import Served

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

router = APIRouter(prefix="/v1")


class TextOptions(Body):
    format: Format = Format()


class Responding(OpenAi):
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

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        return model.chat(
            self.input if isinstance(self.input, str) else _messages(self.input),
            system=self.instructions,
            tools=self.tools or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            think=self.think(model),
            **self.chat_options(),
            **self.settings(model, choice),
        )


@router.post("/responses", responses=EVENTS)
async def respond(body: Responding, service: Served) -> Response:
    details = body.model_dump(include=_ECHOED) | {
        name: usual if (given := getattr(body, name)) is None else given
        for name, usual in _USUAL.items()
    }
    details["text"] = {"format": body.text.format.model_dump()}
    details["truncation"] = "auto" if body.truncate else "disabled"
    return await service.answer(body, body.begin, "openai.response", body.details(**details))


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
        case {"type": str(kind)} if kind.endswith(_HOSTED):  # another server made it, and read it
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
