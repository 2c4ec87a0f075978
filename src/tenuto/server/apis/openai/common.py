"""What completions and responses have in common."""

import json
from typing import Any, Literal

from pydantic import ConfigDict

from tenuto.api.model import LoadedModel
from tenuto.core.events import ToolCall
from tenuto.core.settings import SettingsChanges
from tenuto.server.bodies import Body, GenerationRequest

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "default", "auto", ""]

HEARTBEAT = ": keep-alive\n\n"

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
_THINKING = {"none": False, "minimal": False, "xhigh": "max"} | dict.fromkeys(
    ("default", "auto", "")
)


class OutputSchema(Body):
    """Chat has its schema in `json_schema.schema`, and /v1/responses in `schema`."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"] = "text"

    @property
    def setting(self) -> Any:
        """A model finds the schema in either, and in the ways that people get them wrong."""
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

    def think(self, model: LoadedModel) -> Any:
        """Agents send an effort whatever the model, so for one that cannot think it is void."""
        effort = self.reasoning_effort or self.reasoning.effort or ""
        return _THINKING.get(effort, effort) if model.can_think else None


def arguments(call: ToolCall) -> str:
    return json.dumps(dict(call.arguments), ensure_ascii=False)
