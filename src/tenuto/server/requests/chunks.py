"""Regroups a generation's text into the chunks that its client asked for."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from itertools import groupby

from tenuto.core.events import Done, Event, Failed, Logprob, Preview, Text
from tenuto.server.requests.transcript import Chunking
from tenuto.text.phrases import Splitter


class Chunker:
    """The same text always gives the same chunks, whatever previews came between.

    Tokens go with the next chunk that is sent. The text of an unfinished phrase is shown at the
    start of the preview.
    """

    def __init__(self, chunking: Chunking, *, previewing: bool = False) -> None:
        self._splitter = None if chunking == "token" else Splitter(chunking)
        self._previewing, self._guess = previewing, Preview("")
        self._tokens: list[tuple[str, int]] = []  # each with its model
        self._logprobs: list[Logprob] = []

    def end_detector(self) -> Callable[[str], object]:
        """A function for the engine's thread, which is fed new text and says when a chunk ends."""
        return deepcopy(self._splitter).feed if self._splitter else bool

    def feed(self, event: Event) -> list[Event]:
        if isinstance(event, Preview) and not self._previewing:
            return []
        if not self._splitter:
            return [event]
        if isinstance(event, Done | Failed):
            rest = self._splitter.flush()
            return [*self._chunk(rest), event] if rest or self._tokens else [event]
        if isinstance(event, Text | Preview) and self._previewing:
            return self._with_preview(self._splitter, event)
        return self._cut(self._splitter, event) if isinstance(event, Text) else [event]

    def _with_preview(self, splitter: Splitter, event: Text | Preview) -> list[Event]:
        """The preview comes first, and each chunk then takes its own text off the front of it."""
        held = splitter.held
        if isinstance(event, Preview):
            self._guess = event
            return [Preview(held + event.text)]
        self._guess = self._guess.after(event.text)
        return [Preview(held + event.text + self._guess.text), *self._cut(splitter, event)]

    def _cut(self, splitter: Splitter, event: Text) -> list[Event]:
        pieces = splitter.feed(event.text)
        if event.tool_calls and (rest := splitter.flush()):
            pieces.append(rest)
        chunks: list[Event] = [Text("", (), thinking=event.thinking)] if event.thinking else []
        chunks += (part for piece in pieces for part in self._chunk(piece))
        # A phrase is known to be over only at the next one's token.
        self._tokens += ((event.model, token) for token in event.tokens)
        self._logprobs += event.logprobs
        return [*chunks, Text("", (), tool_calls=event.tool_calls)] if event.tool_calls else chunks

    def _chunk(self, text: str) -> list[Text]:
        """A `Text` has one model, so earlier models' tokens go first, in chunks without text."""
        *earlier, last = [
            Text("", tuple(token for _, token in run), model=model)
            for model, run in groupby(self._tokens, key=lambda written: written[0])
        ] or [Text("", ())]
        chunk = replace(last, text=text, logprobs=tuple(self._logprobs))
        self._tokens, self._logprobs = [], []
        return [*earlier, chunk]
