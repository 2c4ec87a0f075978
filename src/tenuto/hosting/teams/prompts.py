"""The prompts of a team's models that do not read the main model's."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from tenuto.core.errors import ContextOverflowError, TemplateError
from tenuto.core.events import ignore
from tenuto.core.messages import Message
from tenuto.core.sequence import Shape
from tenuto.decoding.model import DecodingModel
from tenuto.hosting.running import RunningModel
from tenuto.store import ModelEntry
from tenuto.text.prompt import Prompt, chat_prompt, completion_prompt
from tenuto.text.template import choose_template

Tokens: TypeAlias = tuple[int, ...]


class Participant(NamedTuple):
    entry: ModelEntry
    member: RunningModel
    writer: DecodingModel
    is_foreign: bool  # it has another tokenizer than the main model


Render: TypeAlias = Callable[
    [Participant], Tokens | None
]  # None: only the main model's prompt will do


def own_prompts(
    participants: Iterable[Participant], render: Render | None
) -> tuple[dict[str, Tokens], list[str]]:
    """By name, and a notice for each model that must sit out. One without a prompt of its own reads
    the main model's, if it has the same tokenizer."""
    prompts, notices = {}, []
    for participant in participants:
        name = participant.writer.name
        reason = "It has another tokenizer, and this request needs the main model's own tokens."
        try:
            if render and (tokens := render(participant)):
                prompts[name] = tokens
        except (ContextOverflowError, TemplateError) as error:
            reason = str(error)
        if participant.is_foreign and name not in prompts:
            notices.append(f"{name} takes no part in this answer. {reason}")
    return prompts, notices


def chat_alone(
    main: Prompt, shape: Shape, leave_open: bool | None, participant: Participant
) -> Tokens | None:
    """Tool calls, and thinking that has begun or is part of a grammar, are in the main's format."""
    if shape.dialect or (shape.thinking and (shape.thinking.begun or shape.grammar)):
        return None
    messages, (entry, member, writer, _) = main.messages, participant
    if entry.system and all(message.role != "system" for message in messages):
        messages = (Message("system", entry.system), *messages)
    return chat_prompt(
        messages,
        choose_template(entry.template, member.seat.header.metadata, member.vocabulary, ignore),
        member.vocabulary,
        context=writer.context,
        truncate=False,
        continue_final_message=leave_open,
        think=False,
    ).tokens


def complete_alone(text: Callable[[], str], participant: Participant) -> Tokens | None:
    return (
        completion_prompt(text(), participant.member.vocabulary) if participant.is_foreign else None
    )
