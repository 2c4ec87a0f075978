"""What the server must remember of a request, apart from what the Sequence holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from time import time
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from tenuto.core.events import Event, Result

Chunking: TypeAlias = Literal["token", "phrase", "sentence"]
Entry: TypeAlias = tuple[int, Event]  # for which of the choices


@dataclass(frozen=True, slots=True)
class RequestSpec:
    """All of it is JSON, so that an answer can go on in the same form after a restart."""

    id: str
    model: str  # as the caller spelled it
    reply_format: Annotated[str, Field(alias="dialect")]  # a `ReplyFormat.name`
    details: Mapping[str, Any] = field(default_factory=dict)  # what its reply format must know
    choices: int = 1
    chunking: Chunking = "token"
    pause_after_chunk: bool = False
    progress: bool = False
    context: int | None = None
    team: Mapping[str, Any] = field(default_factory=dict)  # settings that name other models
    created: float = field(default_factory=time)


@dataclass(frozen=True, slots=True)
class Usage:
    """One choice's tokens. `cached` is a part of `prompt`, and `thinking` of `answer`."""

    prompt: int
    cached: int
    answer: int
    thinking: int


@dataclass(frozen=True, slots=True)
class Outcome:
    """For each choice: a result, its usage, and its prompt unless an earlier server read that."""

    results: tuple[Result, ...]
    usages: tuple[Usage, ...]
    prompts: tuple[tuple[int, ...], ...]
    load_seconds: float
    total_seconds: float
    notices: tuple[str, ...]  # of all choices, each once
