"""Regroups a generation's text into the chunks that its client asked for."""

from collections.abc import Callable
from copy import copy

from tenuto.events import Done, Event, Failed, Logprob, Text
from tenuto.server.terms import Chunking
from tenuto.text.phrases import Splitter


class Chunker:
    """The same events always give the same chunks. Tokens go with the next chunk that is sent."""

    def __init__(self, chunking: Chunking) -> None:
        self._splitter = None if chunking == "token" else Splitter(chunking)
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []

    def lookout(self) -> Callable[[str], object]:
        """For another thread: fed the text to come, it says when that completes a chunk."""
        return copy(self._splitter).feed if self._splitter else bool

    def feed(self, event: Event) -> list[Event]:
        if not self._splitter:
            return [event]
        if isinstance(event, Done | Failed):
            rest = self._splitter.flush()
            return [self._chunk(rest), event] if rest or self._tokens else [event]
        if not isinstance(event, Text):
            return [event]

        pieces = self._splitter.feed(event.text)
        if event.tool_calls and (rest := self._splitter.flush()):
            pieces.append(rest)
        chunks: list[Event] = [Text("", (), thinking=event.thinking)] if event.thinking else []
        chunks += map(self._chunk, pieces)
        self._tokens += event.tokens  # a phrase is known to be over only at the next one's token
        self._logprobs += event.logprobs
        return [*chunks, Text("", (), tool_calls=event.tool_calls)] if event.tool_calls else chunks

    def _chunk(self, text: str) -> Text:
        chunk = Text(text, tuple(self._tokens), tuple(self._logprobs))
        self._tokens, self._logprobs = [], []
        return chunk
