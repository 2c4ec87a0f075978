"""A generation's prompt and committed tokens. KV cells and a parser's state derive from them."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tenuto.core.events import Logprob
from tenuto.core.messages import Message
from tenuto.core.settings import Settings


@dataclass(frozen=True, slots=True)
class Segment:
    """Tokens that one model wrote, and their bytes. `ends`: it then chose to stop."""

    model: str  # its name in a team
    tokens: tuple[int, ...]
    data: bytes
    logprobs: tuple[Logprob, ...] = ()
    ends: bool = False
    specialist: int | None = None  # its index among a team's specialists, if it wrote as one
    confidence: float = field(default=1.0, compare=False)  # only used before it is committed


class Thinking(NamedTuple):
    """The tags around a model's thinking. `begun`: the prompt has the first already."""

    start: str
    end: str
    begun: bool


@dataclass(frozen=True, slots=True)
class Shape:
    """What an answer must look like, and what it may hold besides text."""

    grammar: str | None = None  # in llguidance's Lark
    trigger: str = ""  # a regular expression; with one, the grammar is only for what follows each
    prefill: str = ""  # the start of what the grammar describes, if that is in the prompt
    thinking: Thinking | None = None
    dialect: str | None = None  # of its tool calls
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # their schemas
    parallel: bool = True  # whether it may go on after a call
    spellings: Mapping[int, str] = field(default_factory=dict)  # markers that segments spell out
    wrappers: tuple[str, ...] = ()  # markup around its parts, which is left out of the text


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
    lead: str = ""  # the name of a team's main model, whose prompt that is
    prompts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of others, by name
    exact: bool = True  # False once it has been restored where other arithmetic is used
    system_tokens: int = 0  # how much of the prompt is only the system prompt and the tools
    message_ends: tuple[int, ...] = ()  # the places in the prompt that follow a marker
    lasting_tokens: int | None = None  # of the prompt, if the next is sure to differ after those
    segments: list[Segment] = field(default_factory=list, init=False)
    tokens: list[int] = field(init=False)  # the prompt's and the answer's, each in its writer's ids
    largest_token: int = field(init=False)  # an image's exceed every vocabulary
    root: "Sequence | None" = field(default=None, init=False)  # of a branch: its original
    _data: bytes = field(default=b"", init=False)  # of all the segments
    _committed: int | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)
        self.largest_token = max(map(abs, self.prompt), default=0)

    @property
    def answer(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def text(self) -> str:
        return self._data.decode(errors="ignore")

    @property
    def tentative(self) -> int:
        """How many tokens a branch has beyond what is committed."""
        return 0 if self._committed is None else len(self.tokens) - self._committed

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - (len(self.tokens) - len(self.prompt))

    def copy(self) -> "Sequence":
        duplicate = copy(self)
        duplicate.segments, duplicate.tokens = self.segments.copy(), self.tokens.copy()
        return duplicate

    def branch(self) -> "Sequence":
        """A copy for a decoder to write ahead in."""
        branch = self.copy()
        branch.root, branch._committed = self.root or self, len(self.tokens) - self.tentative
        return branch

    def append(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.tokens += segment.tokens
        self._data += segment.data
        self.largest_token = max((self.largest_token, *segment.tokens))
