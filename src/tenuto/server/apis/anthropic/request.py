"""What a message is asked with, and its blocks as the library's messages."""

from collections.abc import Iterator
from typing import Any, Literal

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError, concerning
from tenuto.core.settings import SettingsChanges
from tenuto.server.apis.anthropic.reply import MessagesReply
from tenuto.server.bodies import Body, Count, GenerationRequest, MessageList, Objects, Texts
from tenuto.server.replies import Object, present

# Claude Code starts its system prompt with this. It differs each time, so nothing would be cached.
_BILLING = "x-anthropic-billing-header:"


class ThinkingOptions(Body):
    type: str = "disabled"  # or "enabled" or "adaptive"


class OutputOptions(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: dict[str, Any] | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesRequest(GenerationRequest):
    reply_format = MessagesReply

    messages: MessageList
    system: str | Objects = ""
    max_tokens: Count | None = None
    stop_sequences: Texts = []
    tools: Objects = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputOptions = OutputOptions()
    output_format: dict[str, Any] | None = None  # its former place
    truncate: bool = False  # these clients expect an error, and shorten the history themselves

    def changes(self, choice: int = 0) -> SettingsChanges:
        changes = super().changes()
        changes["stop"] = list(filter(None, self.stop_sequences)) or changes["stop"]
        return changes | SettingsChanges(format=self.output_config.format or self.output_format)

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        return model.chat(
            _messages(self.messages),
            truncate=self.truncate,
            continue_final_message=self.continue_final_message,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            **self._prompt_options(model),
            **self.changes(),
        )

    def count(self, model: LoadedModel) -> int:
        return model.count_tokens(_messages(self.messages), **self._prompt_options(model))

    def _prompt_options(self, model: LoadedModel) -> dict[str, Any]:
        """Agents ask for thinking whatever the model, so one that cannot think ignores that."""
        effort, choice = self.output_config.effort, self.tool_choice
        think = self.thinking.type != "disabled" and (
            "max" if effort == "xhigh" else effort or True
        )
        texts = (_text_of(block) for block in _blocks(self.system))
        return {
            "system": "\n\n".join(text for text in texts if not text.startswith(_BILLING)) or None,
            "tools": [
                t | {"type": "function"} if t.get("type") == "custom" else t for t in self.tools
            ],
            "tool_choice": {"name": choice.name} if choice.type == "tool" else choice.type,
            "think": think if model.can_think else None,
            "chat_template_kwargs": self.chat_template_kwargs,
        }


@concerning("messages")
def _messages(given: list[Object]) -> list[Object]:
    """A reminder in the middle becomes the user's. Many templates would have it moved to the
    start, and then all that follows would be read again."""
    messages: list[Object] = []
    for one in given:
        is_reminder = one.get("role") == "system" and bool(messages)
        messages += _split("user" if is_reminder else one.get("role"), one.get("content"))
    return messages


def _split(role: object, content: object) -> Iterator[Object]:
    """A tool's result is a block here, and a message of its own for a template."""
    parts: list[object] = []
    thoughts, calls, has_results = [], [], False
    for block in _blocks(content):
        match block:
            case {"type": "tool_result"}:
                has_results = True
                yield _result(block)
            case {"type": "tool_use"}:
                calls.append(block)
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": str(kind)} if kind.endswith(("_thinking", "_tool_use", "_tool_result")):
                pass  # what only Anthropic's servers have seen or run
            case {"type": "image"}:
                parts.append(block)
            case _:
                parts.append(_text_of(block))
    if parts or not has_results:
        more = present(thinking="\n".join(thoughts), tool_calls=calls)
        yield {"role": role, "content": parts, **more}


def _result(block: Object) -> Object:
    content = block.get("content")
    if block.get("is_error") and isinstance(content, str | list | None):
        content = ["The call failed:", *_blocks(content or [])]
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}


def _blocks(content: object) -> list[Any]:
    if not isinstance(content, str | list):
        raise SettingsError(f"A message needs content: text or blocks, not {content!r:.80}.")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text_of(block: object) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise SettingsError(f"Tenuto cannot read a block of type {kind!r:.40} here.")
    raise SettingsError(f"A block is {{'type': 'text', 'text': ...}}, not {block!r:.80}.")
