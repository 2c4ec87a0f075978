"""What the server keeps of one request: what was asked for, and what has been sent in answer."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from time import monotonic, time
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from tenuto.core.errors import TenutoError
from tenuto.core.events import (
    Done,
    Event,
    Failed,
    GenerationState,
    Notice,
    Preview,
    PromptProgress,
    Result,
    Text,
    Timings,
)
from tenuto.server.waiting import Signal

Chunking: TypeAlias = Literal["token", "phrase", "sentence"]
Entry: TypeAlias = tuple[int, Event]  # an event, with the choice that it belongs to

NATIVE_FORMAT = "tenuto"  # the reply format of `tenuto.connect`


@dataclass(frozen=True, slots=True)
class RequestSpec:
    """What the Sequence lacks. It is JSON, so that an answer keeps its form over a restart."""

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


class Transcript:
    """For any number of readers. Its entries only grow, until all choices are done or one fails.

    A preview is no entry: only each choice's latest is kept, so none is ever replayed or stored.
    """

    def __init__(self, choices: int, entries: Iterable[Entry] = ()) -> None:
        self.entries: list[Entry] = []
        self.previews = [""] * choices  # what may follow each choice's last chunk
        self.changed = Signal()
        self.results: dict[int, Result] = {}
        self.error: TenutoError | None = None
        self.prompts: dict[int, tuple[int, ...]] = {}  # of the choices that this server has run
        self.first_text_seconds: float | None = None
        self.load_seconds = 0.0
        self._began = self._last_entry_at = monotonic()
        self._choices = choices
        self._thinking_tokens: dict[int, int] = {}
        for entry in entries:
            self.add(*entry)

    @property
    def open_choices(self) -> list[int]:
        return [] if self.error else [n for n in range(self._choices) if n not in self.results]

    @property
    def ended(self) -> bool:
        return self.error is not None or len(self.results) == self._choices

    @property
    def final_state(self) -> GenerationState | None:
        if self.error:
            return "failed"
        if not self.ended:
            return None
        reasons = {result.finish_reason for result in self.results.values()}
        return "cancelled" if "cancelled" in reasons else "done"

    @property
    def weight(self) -> int:
        """A measure of its memory, in entries."""
        return len(self.entries) + sum(map(len, self.prompts.values())) // 8

    @property
    def total_seconds(self) -> float:
        return self._last_entry_at - self._began

    @property
    def notices(self) -> tuple[str, ...]:
        """Of all choices, each once."""
        return tuple({event.text: None for _, event in self.entries if isinstance(event, Notice)})

    def add(self, choice: int, event: Event) -> None:
        if self.error or choice in self.results:
            return
        if not isinstance(event, Preview):
            self.entries.append((choice, event))
            self._last_entry_at = monotonic()
        match event:
            case Preview():
                self.previews[choice] = event.text
            case Text():
                self.previews[choice] = Preview(self.previews[choice]).after(event.text).text
                self.first_text_seconds = self.first_text_seconds or monotonic() - self._began
            case Done():
                self.previews[choice], self.results[choice] = "", event.result
            case Failed():
                self.error = event.error
        self.changed.send()

    def clear_previews(self) -> None:
        self.previews = [""] * self._choices

    def chunks(self, choice: int = 0) -> Iterator[Text]:
        return (event for n, event in self.entries if n == choice and isinstance(event, Text))

    def as_one_chunk(self, choice: int = 0) -> Text:
        result = self.results[choice]
        return Text(result.text, result.tokens, result.logprobs, result.thinking, result.tool_calls)

    def count_thinking(self, choice: int, events: Iterable[Event]) -> None:
        """Counts in the engine's `events`, since a phrase's chunk mixes in earlier tokens."""
        self._thinking_tokens[choice] = _thinking_tokens(events)

    def usage(self, choice: int = 0) -> Usage:
        """What was cached is read from the first progress events. The result's timings may be
        those of a second reading of the prompt, after a pause to disk."""
        events = (event for n, event in self.entries if n == choice)
        reading = PromptProgress(0, 0, 0, 0)
        for event in takewhile(lambda event: not isinstance(event, Text), events):
            reading = event if isinstance(event, PromptProgress) else reading
        prompt = len(self.prompts.get(choice, ())) or reading.total
        thinking = self._thinking_tokens.get(choice) or _thinking_tokens(self.chunks(choice))
        return Usage(prompt, min(prompt, reading.cache), len(self.results[choice].tokens), thinking)

    def fail(self, error: TenutoError) -> None:
        for choice in self.open_choices:
            self.add(choice, Failed(error))

    def cancel(self) -> None:
        """Ends the open choices when no engine has them. An engine would send its own `Done`."""
        for choice in self.open_choices:
            chunks = list(self.chunks(choice))
            tokens = tuple(token for chunk in chunks for token in chunk.tokens)
            writers = Counter(chunk.model for chunk in chunks if chunk.model for _ in chunk.tokens)
            result = Result(
                "".join(chunk.text for chunk in chunks),
                tokens,
                "cancelled",
                exact=False,
                seed=0,
                timings=Timings(0, 0, 0, 0, len(tokens), 0, 0),
                logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
                thinking="".join(chunk.thinking for chunk in chunks),
                tool_calls=tuple(call for chunk in chunks for call in chunk.tool_calls),
                tokens_by_model=dict(writers),
            )
            self.add(choice, Done(result))


def _thinking_tokens(events: Iterable[Event]) -> int:
    """Only an answer's start can be thinking, so it is all up to the last token that added any."""
    written = thinking = 0
    for event in events:
        if isinstance(event, Text):
            written += len(event.tokens)
            thinking = written if event.thinking else thinking
    return thinking
