"""What one request has been given so far, for any number of readers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile
from time import monotonic

from tenuto.core.errors import TenutoError
from tenuto.core.events import (
    Done,
    Event,
    Failed,
    Notice,
    Preview,
    PromptProgress,
    Result,
    Text,
    Timings,
)
from tenuto.server.requests.spec import Entry, Usage
from tenuto.server.waiting import Signal


class Transcript:
    """Its entries only grow. It has ended when every choice is done, or one has failed.

    A preview is no entry: only each choice's latest is kept, so none is ever replayed or stored.
    """

    def __init__(self, choices: int, entries: Iterable[Entry] = ()) -> None:
        self.entries: list[Entry] = []
        self.previews = [""] * choices  # what may follow each choice's last chunk
        self.changed = Signal()
        self.results: dict[int, Result] = {}
        self.error: TenutoError | None = None
        self.first_text_at: float | None = None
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
    def notices(self) -> tuple[str, ...]:
        return tuple({event.text: None for _, event in self.entries if isinstance(event, Notice)})

    def add(self, choice: int, event: Event) -> None:
        if self.error or choice in self.results:
            return
        if not isinstance(event, Preview):
            self.entries.append((choice, event))
        match event:
            case Preview():
                self.previews[choice] = event.text
            case Text():
                self.previews[choice] = Preview(self.previews[choice]).after(event.text).text
                self.first_text_at = self.first_text_at or monotonic()
            case Done():
                self.previews[choice], self.results[choice] = "", event.result
            case Failed():
                self.error = event.error
        self.changed.send()

    def clear_previews(self) -> None:
        self.previews = [""] * self._choices

    def chunks(self, choice: int = 0) -> Iterator[Text]:
        return (event for n, event in self.entries if n == choice and isinstance(event, Text))

    def count_thinking(self, choice: int, events: Iterable[Event]) -> None:
        """From the engine's own events, since a phrase's chunk also has the tokens before it."""
        self._thinking_tokens[choice] = _thinking_tokens(events)

    def usage(self, choice: int, prompt_tokens: int) -> Usage:
        """Of a choice that has ended. `prompt_tokens` is 0 if an earlier server read the prompt.

        The timings do not say what was cached: they may be of a reading after a pause to disk.
        """
        events = (event for n, event in self.entries if n == choice)
        reading = PromptProgress(0, 0, 0, 0)
        for event in takewhile(lambda event: not isinstance(event, Text), events):
            reading = event if isinstance(event, PromptProgress) else reading
        prompt = prompt_tokens or reading.total
        thinking = self._thinking_tokens.get(choice) or _thinking_tokens(self.chunks(choice))
        return Usage(prompt, min(prompt, reading.cache), len(self.results[choice].tokens), thinking)

    def fail(self, error: TenutoError) -> None:
        for choice in self.open_choices:
            self.add(choice, Failed(error))

    def cancel(self) -> None:
        """For choices that no engine is working on, which would otherwise say so itself."""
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
