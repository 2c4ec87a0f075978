"""The truth about one generation. Everything else (KV cells, held-back text) derives from it."""

from dataclasses import dataclass, field, replace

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


@dataclass(eq=False)
class Sequence:
    """A prompt and the answer so far. It only grows."""

    prompt: tuple[int, ...]
    settings: Settings
    seed: int
    max_tokens: int  # of the answer: the setting, or the room in the context if that is less
    messages: tuple[Message, ...] = ()
    truncated_messages: int = 0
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
