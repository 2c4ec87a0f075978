"""A small local model previews a slow stream, whoever writes that."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from time import monotonic
from typing import TYPE_CHECKING

from tenuto.api.preview.guess import CAUTION, Guess
from tenuto.api.preview.guesser import Guesser
from tenuto.api.preview.stream import Main, Stream
from tenuto.core import checks
from tenuto.core.events import Done, Event, Failed, Notice, Preview, Text
from tenuto.core.messages import Messages, parse_messages

if TYPE_CHECKING:
    from tenuto.api.model import LoadedModel

FRAME_SECONDS = 0.04  # a preview grows no more often than this; the main's events never wait
FAST_CHARS_PER_SECOND = 100  # several times the speed of reading
_RECENT_PIECES = 8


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
    guesser = Guesser(small, parse_messages(messages), system, guess)
    return _previewed(Main(stream, FRAME_SECONDS), guesser)


def _previewed(main: Main, guesser: Guesser) -> Generator[Event, None, None]:
    shown, pace = Preview(""), _Pace()
    try:
        guesser.update("", rest=main.paused)
        guesser.start()
        for event in main:
            if isinstance(event, Done | Failed):
                guesser.stop()
                yield event
                return
            committed = pace.note(event) if isinstance(event, Text) else ""
            text = guesser.update(committed, rest=main.paused or pace.needs_no_preview)
            if event and not isinstance(event, Preview):  # the stream's own would contradict ours
                shown = shown.after(committed)
                yield event
            if (latest := Preview("" if pace.thinking else text)) != shown:
                yield (shown := latest)
            if failure := guesser.failure:
                guesser.failure = None
                yield Notice(f"The preview has stopped. {failure}")
        if shown.text:  # pieces of text have no last event that would clear it
            yield Preview("")
    finally:
        guesser.stop()


class _Pace:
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
