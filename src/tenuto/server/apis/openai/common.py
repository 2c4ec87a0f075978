"""What OpenAI's routes have in common: errors, and the fields of requests for text."""

import json
from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import ContextOverflowError, ModelNotFoundError, SettingsError, TenutoError
from tenuto.core.events import ToolCall
from tenuto.core.messages import Message, Messages, is_system, parse_messages
from tenuto.core.settings import SettingsChanges
from tenuto.server.bodies import Body, GenerationRequest
from tenuto.server.errors import message_of, status_of
from tenuto.server.replies import Object

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "default", "auto", ""]

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
_THINKING = {"none": False, "minimal": False, "xhigh": "max"} | dict.fromkeys(
    ("default", "auto", "")
)
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


class UnknownResponseError(SettingsError):
    """A `previous_response_id` that the server does not have."""


_CODES = {
    ContextOverflowError: "context_length_exceeded",
    ModelNotFoundError: "model_not_found",
    UnknownResponseError: "previous_response_not_found",
}


def openai_error(error: TenutoError, field: str | None = None) -> Object:
    """It has a type, a code and the field at fault."""
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    code = next((code for known, code in _CODES.items() if isinstance(error, known)), None)
    body: Object = {"message": message_of(error, field), "type": kind, "param": field, "code": code}
    if isinstance(error, ContextOverflowError):  # llama-server's counts
        body |= {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
    return {"error": body}


class OutputSchema(Body):
    """Chat has its schema in `json_schema.schema`, and /v1/responses in `schema`."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"] = "text"

    @property
    def setting(self) -> Any:
        """The `format` setting. The library finds the schema in it, wherever it was put."""
        if self.type == "text" and ("type" in self.model_fields_set or not self.model_extra):
            return None
        kind = {} if self.type == "text" else {"type": self.type}
        return kind | (self.model_extra or {})


class Reasoning(Body):
    effort: Effort | None = None


class OpenAiRequest(GenerationRequest):
    truncate: bool = False  # OpenAI's clients expect an error, and shorten the history themselves
    repetition_penalty: float | None = None  # vLLM's name
    reasoning: Reasoning = Reasoning()
    reasoning_effort: Effort | None = None

    def changes(self, choice: int = 0) -> SettingsChanges:
        changes = super().changes(choice)
        if self.repetition_penalty:
            changes["repeat_penalty"] = self.repetition_penalty
        return changes

    def settings(self, model: LoadedModel, choice: int) -> Any:
        """OpenAI's defaults stand in for Ollama's, but not for what the model recommends."""
        defaults = {k: v for k, v in _DEFAULTS.items() if k not in model.recommended}
        return defaults | {k: v for k, v in self.changes(choice).items() if v is not None}

    def chat(
        self, model: LoadedModel, choice: int, messages: Messages, system: str | None = None
    ) -> Reply:
        options = self.chat_options() | self.settings(model, choice)
        return model.chat(plain_roles(messages), system=system, think=self.think(model), **options)

    def think(self, model: LoadedModel) -> Any:
        """Agents send an effort whatever the model, so one that cannot think ignores it."""
        effort = self.reasoning_effort or self.reasoning.effort or ""
        return _THINKING.get(effort, effort) if model.can_think else None


def plain_roles(messages: Messages) -> list[Message]:
    """`developer` is this API's name for `system`, and most templates know only that."""
    return [replace(m, role="system") if is_system(m) else m for m in parse_messages(messages)]


def arguments(call: ToolCall) -> str:
    return json.dumps(dict(call.arguments), ensure_ascii=False)
