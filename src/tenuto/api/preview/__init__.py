"""A small local model previews a slow stream, whoever writes that."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeAlias

from tenuto.api.preview.guess import CAUTION, Guess
from tenuto.api.preview.guesser import Guesser
from tenuto.api.remote.threads import in_background
from tenuto.api.reply import Reply
from tenuto.core import checks
from tenuto.core.events import Done, Event, Failed, Notice, Preview, Text
from tenuto.core.messages import Messages, parse_messages

if TYPE_CHECKING:
    from tenuto.api.model import LoadedModel

Stream: TypeAlias = Reply | Iterable[str]

FRAME_SECONDS = 0.04  # a preview grows no more often than this; the main's events never wait
FAST_CHARS_PER_SECOND = 100  # several times the speed of reading
_RECENT_PIECES = 8
_END = object()


def preview(
    stream: Stream | Callable[[], Stream],
    small: "LoadedModel",
    messages: Messages,
    *,
    system: str | None = None,
    caution: float = CAUTION,
) -> Generator[Event, None, None]:
    """The events of `stream`, which answers `messages`, with `small`'s guesses between them.

    `stream` is a `Reply` or pieces of text, or a function that returns either and may take its
    time. More `caution` shows less, and takes less back. Leaving the loop stops the small model.
    """
    if isinstance(stream, str | bytes) or not (isinstance(stream, Iterable) or callable(stream)):
        raise checks.invalid("stream", stream, "a Reply, or an iterable of text pieces")
    if not callable(getattr(small, "chat", None)):
        raise checks.invalid("small", small, "a model from tenuto.load")
    guess = Guess(checks.number("caution", caution, 0, 100))
    texts = tuple(replace(one, images=()) for one in parse_messages(messages, opens_files=True))
    guesser = Guesser(small, texts, system, guess)
    return _previewed(_PolledStream(stream), guesser)


class _PolledStream:
    """Reads the stream that is being previewed, never ahead of the caller. Iterating gives its
    events, and None after each frame without one."""

    def __init__(self, stream: Stream | Callable[[], Stream]) -> None:
        self._stream = stream

    @property
    def paused(self) -> bool:
        return isinstance(self._stream, Reply) and self._stream.state == "paused"

    def __iter__(self) -> Iterator[Event | None]:
        if not isinstance(self._stream, Iterable):
            yield from self._until(started := in_background(self._stream))
            self._stream = started.result()
        if isinstance(self._stream, Reply):
            yield from self._events(self._stream)
        else:
            yield from self._pieces(iter(self._stream))

    def _events(self, reply: Reply) -> Iterator[Event | None]:
        event = None
        while not isinstance(event, Done | Failed):
            try:
                event = next(reply.events(FRAME_SECONDS))
            except TimeoutError:
                event = None
            yield event

    def _pieces(self, pieces: Iterator[str]) -> Iterator[Text | None]:
        while True:
            yield from self._until(coming := in_background(partial(next, pieces, _END)))
            if (piece := coming.result()) is _END:
                return
            if not isinstance(piece, str | None):  # OpenAI's first and last deltas have None
                raise checks.invalid("A piece of the stream", piece, "text")
            yield Text(piece, ()) if piece else None

    def _until(self, future: Future[Any]) -> Iterator[None]:
        while not wait([future], FRAME_SECONDS).done:
            yield None


def _previewed(main: _PolledStream, guesser: Guesser) -> Generator[Event, None, None]:
    shown, speed = Preview(""), _StreamSpeed()
    try:
        guesser.update("", rest=main.paused)
        guesser.start()
        for event in main:
            if isinstance(event, Done | Failed):
                guesser.stop()
                yield event
                return
            committed = speed.note(event) if isinstance(event, Text) else ""
            text = guesser.update(committed, rest=main.paused or speed.needs_no_preview)
            if event and not isinstance(event, Preview):  # the stream's own would contradict ours
                shown = shown.after(committed)
                yield event
            if (latest := Preview("" if speed.thinking else text)) != shown:
                yield (shown := latest)
            if failure := guesser.failure:
                guesser.failure = None
                yield Notice(f"The preview has stopped. {failure}")
        if shown.text:  # pieces of text have no last event that would clear it
            yield Preview("")
    finally:
        guesser.stop()


class _StreamSpeed:
    def __init__(self) -> None:
        self.thinking = False
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_PIECES)

    def note(self, event: Text) -> str:
        if event.text or event.thinking:
            self.thinking = not event.text
            self._recent.append((monotonic(), len(event.text)))
        return event.text

    @property
    def needs_no_preview(self) -> bool:
        """The rate is measured up to now, so a stream that stalls is previewed again."""
        if self.thinking or len(self._recent) < _RECENT_PIECES:
            return self.thinking
        written = sum(length for _, length in self._recent)
        return written > FAST_CHARS_PER_SECOND * (monotonic() - self._recent[0][0])
