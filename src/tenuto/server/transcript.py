"""What one request has been given so far, for any number of readers."""

from collections.abc import Iterable, Iterator
from time import monotonic

from tenuto.errors import TenutoError
from tenuto.events import Done, Event, Failed, Result, Text, Timings
from tenuto.server.terms import Entry
from tenuto.server.waiting import Signal


class Transcript:
    """It only grows. It has ended when every choice is done, or one has failed."""

    def __init__(self, choices: int, entries: Iterable[Entry] = ()) -> None:
        self.entries: list[Entry] = []
        self.changed = Signal()
        self.results: dict[int, Result] = {}
        self.error: TenutoError | None = None
        self.first_text_at: float | None = None
        self._choices = choices
        for entry in entries:
            self.add(*entry)

    @property
    def open_choices(self) -> list[int]:
        return [] if self.error else [n for n in range(self._choices) if n not in self.results]

    @property
    def ended(self) -> bool:
        return self.error is not None or len(self.results) == self._choices

    def add(self, choice: int, event: Event) -> None:
        if self.error or choice in self.results:
            return
        self.entries.append((choice, event))
        if isinstance(event, Text):
            self.first_text_at = self.first_text_at or monotonic()
        elif isinstance(event, Done):
            self.results[choice] = event.result
        elif isinstance(event, Failed):
            self.error = event.error
        self.changed.send()

    def chunks(self, choice: int = 0) -> Iterator[Text]:
        return (event for n, event in self.entries if n == choice and isinstance(event, Text))

    def fail(self, error: TenutoError) -> None:
        for choice in self.open_choices:
            self.add(choice, Failed(error))

    def cancel(self) -> None:
        """For choices that no engine is working on, which would otherwise say so itself."""
        for choice in self.open_choices:
            chunks = list(self.chunks(choice))
            tokens = tuple(token for chunk in chunks for token in chunk.tokens)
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
            )
            self.add(choice, Done(result))
