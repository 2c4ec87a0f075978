"""The truth about one generation. Everything else (KV cells, a parser's state) derives from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tenuto.events import Logprob
from tenuto.messages import Message
from tenuto.settings import Settings


@dataclass(frozen=True, slots=True)
class Segment:
    """Tokens that one model wrote, and their bytes. `ends`: it then chose to stop."""

    model: str
    tokens: tuple[int, ...]
    data: bytes
    logprobs: tuple[Logprob, ...] = ()
    ends: bool = False


class Thinking(NamedTuple):
    """The tags around a model's thinking. `begun`: the prompt has the first already."""

    start: str
    end: str
    begun: bool


@dataclass(frozen=True, slots=True)
class Shape:
    """What an answer must look like, and what it may hold besides text."""

    grammar: str | None = None  # in llguidance's Lark
    prefill: str = ""  # the start of what the grammar describes, if that is in the prompt
    thinking: Thinking | None = None
    dialect: str | None = None  # of its tool calls
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # their schemas
    parallel: bool = True  # whether it may go on after a call
    spellings: Mapping[int, str] = field(default_factory=dict)  # markers that segments spell out


@dataclass(eq=False)
class Sequence:
    """A prompt and the answer so far. It only grows."""

    prompt: tuple[int, ...]
    settings: Settings
    seed: int
    max_tokens: int  # of the answer: the setting, or the room in the context if that is less
    messages: tuple[Message, ...] = ()
    truncated_messages: int = 0
    shape: Shape = field(default_factory=Shape)
    segments: list[Segment] = field(default_factory=list, init=False)
    tokens: list[int] = field(init=False)  # the prompt's and the answer's

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)

    @property
    def answer(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - (len(self.tokens) - len(self.prompt))

    def copy(self) -> "Sequence":
        copy = replace(self)
        copy.segments, copy.tokens = self.segments.copy(), self.tokens.copy()
        return copy

    def append(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.tokens += segment.tokens
