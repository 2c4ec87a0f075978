"""Ways to rearrange a conversation, losing none of its text, for a template that cannot take it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeAlias

from tenuto.core.messages import Message

Conversation: TypeAlias = tuple[Message, ...]


def is_system(message: Message) -> bool:
    return message.role in ("system", "developer")


def arrangements(messages: Conversation) -> Iterator[tuple[Conversation, tuple[str, ...]]]:
    """The conversation as it is, then ever more merged, each with the notices that it needs."""
    notices: tuple[str, ...] = ()
    yield messages, notices
    for merge, notice in (
        (_one_system_message, "the system messages were joined into one, at the start"),
        (_alternating, "neighbouring messages with the same role were joined"),
        (_no_system_message, "the system message was put before the user's first words"),
    ):
        if (merged := merge(messages)) != messages:
            messages, notices = merged, (*notices, f"To suit the chat template, {notice}.")
            yield messages, notices


def _one_system_message(messages: Conversation) -> Conversation:
    system = [message for message in messages if is_system(message)]
    others = tuple(message for message in messages if not is_system(message))
    return (_joined("system", system), *others) if system else others


def _alternating(messages: Conversation) -> Conversation:
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        joinable = role in ("user", "assistant") and not any(message.extra for message in run)
        merged += [_joined(role, run)] if joinable else run
    return tuple(merged)


def _no_system_message(messages: Conversation) -> Conversation:
    if not is_system(messages[0]):
        return messages
    count = 2 if messages[1:] and messages[1].role == "user" else 1
    return (_joined("user", messages[:count]), *messages[count:])


def _joined(role: str, messages: Sequence[Message]) -> Message:
    content = "\n\n".join(message.content for message in messages if message.content)
    return replace(messages[-1], role=role, content=content)
