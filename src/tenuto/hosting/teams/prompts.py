"""A chat's prompt, written again with the template of another model than the main one."""

from tenuto.core.events import ignore
from tenuto.core.messages import Message
from tenuto.core.sequence import Shape
from tenuto.hosting.running import RunningModel
from tenuto.store import ModelEntry
from tenuto.text.prompt import Prompt, chat_prompt
from tenuto.text.template import choose_template


def can_be_rewritten(prompt: Prompt, shape: Shape) -> bool:
    """Not if it depends on the main model's own tokens, tool-call format or thinking tags."""
    needs_tags = shape.thinking and (shape.thinking.begun or shape.grammar)
    return not (prompt.follows_tokens or shape.dialect or needs_tags)


def rewritten(
    prompt: Prompt, entry: ModelEntry, model: RunningModel, context: int
) -> tuple[int, ...]:
    messages = prompt.messages
    if entry.system and all(message.role != "system" for message in messages):
        messages = (Message("system", entry.system), *messages)
    return chat_prompt(
        messages,
        choose_template(entry.template, model.header.metadata, model.vocabulary, ignore),
        model.vocabulary,
        context=context,
        truncate=False,
        continue_final_message=prompt.is_open,
        think=False,
    ).tokens
