"""An answer that is being written."""

import logging
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from copy import deepcopy
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias, cast

from tenuto.api.display import Display
from tenuto.core import checks
from tenuto.core.errors import SettingsError
from tenuto.core.events import (
    Done,
    Event,
    Failed,
    GenerationState,
    Notice,
    Preview,
    Progress,
    PromptProgress,
    Report,
    Result,
    Text,
    ignore,
)
from tenuto.core.files import StrPath, check_replaceable
from tenuto.engine.generation import END, Generation
from tenuto.engine.job import Pause
from tenuto.engine.saving.file import is_saved
from tenuto.text.phrases import Splitter, Unit

if TYPE_CHECKING:
    from tenuto.api.control import Control

Show: TypeAlias = Callable[[Progress | Notice | PromptProgress], None]

WARN_AFTER_SECONDS = 10.0
_STILL_PAUSED = "This reply is paused, and reading it waits until resume() is called."
_BEFORE_THE_ANSWER = (Notice, PromptProgress, Preview)


class ReplyControl(Protocol):
    """What a reply needs of its generation, be that in this process or on a server.

    Only `release`, `resume` and `save` block. `abandon` is safe in a finalizer.
    """

    id: str | None
    generation: Generation

    @property
    def state(self) -> GenerationState: ...

    def pause(self, reason: Pause) -> "Future[None]": ...

    def release(self) -> Path | None: ...

    def lift(self, *reasons: Pause) -> object: ...

    def write_phrase(self, read: int, ends: Callable[[str], object]) -> None: ...

    def resume(self) -> None: ...

    def save(self, path: StrPath) -> None: ...

    def cancel(self) -> None: ...

    def abandon(self) -> None: ...


class Reply(AbstractContextManager["Reply"], AbstractAsyncContextManager["Reply"]):
    """Iterate over it, with `for` or `async for`, to get the text as it comes. A second loop goes
    on where the first one stopped. One thread at a time may read; any may pause, resume or cancel.

    It is cancelled by `cancel()`, at the end of its `with` block, or when nothing refers to it.
    """

    def __init__(self, control: ReplyControl, display: Callable[[], AbstractContextManager[Show]]):
        self.id = control.id  # on its server, if it has one
        self._control = control
        self._generation = control.generation
        self._display = display
        self._read = 0  # events handed to the caller
        self._shown = 0  # events handed to the display
        self._splitter = Splitter()
        self._pieces: deque[str] = deque()  # cut from events that were read, and not yet handed on
        self._notices_shown: set[Notice] = set()
        self._warned = False
        self._cancelled = False  # by `cancel()`, whether or not the model was still writing
        self._handed_chars = 0  # of the text, by any loop or as a result
        self._on_drop = weakref.finalize(self, control.abandon)

    def __exit__(self, *_: object) -> None:
        self._control.cancel()  # what has been written can still be read

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def __iter__(self) -> Iterator[str]:
        yield from self._leftovers()
        self._show_prompt(None)
        for event in self.events():
            if self._cancelled:
                return
            if text := self._text_of(event):
                yield self._handed(text)

    async def __aiter__(self) -> AsyncIterator[str]:
        for text in self._leftovers():
            yield text
        async for event in self.events_async():
            if self._cancelled:
                return
            if text := self._text_of(event):
                yield self._handed(text)

    def __await__(self) -> Generator[Any, None, Result]:
        """`await reply` is `result()` for asyncio."""
        self._reached(END)
        return self._result_of((yield from self._wait_async(END).__await__()))

    @property
    def state(self) -> GenerationState:
        return self._control.state

    @property
    def control(self) -> "Control":
        """For the server, whose replies are all local, and which steers them directly."""
        return cast("Control", self._control)

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the whole answer. After a TimeoutError, the answer goes on."""
        deadline = _deadline(timeout)
        self._reached(END)
        self._show_prompt(deadline)
        return self._result_of(self._wait(END, deadline))

    def events(self, timeout: float | None = None) -> Iterator[Event]:
        """Everything that happens, up to `Done` or `Failed`. `timeout`: seconds for each event."""
        event = None
        while not isinstance(event, Done | Failed):
            yield (event := self._taken(self._wait(self._read, _deadline(timeout))))

    async def events_async(self) -> AsyncIterator[Event]:
        """`events()` for asyncio."""
        event = None
        while not isinstance(event, Done | Failed):
            yield (event := self._taken(await self._wait_async(self._read)))

    def phrases(
        self, *, pause: bool = False, unit: Unit = "phrase", timeout: float | None = None
    ) -> Iterator[str]:
        """The text in pieces for speech. With `pause`, the model rests while the loop's body runs,
        and leaving the loop early leaves it paused. Once it is cancelled, no piece follows."""
        self._begin_phrases(unit)
        if not self._read:
            self._request_phrase(pause)
            self._show_prompt(_deadline(timeout))
        events, ended = self.events(timeout), False
        while (self._pieces or not ended) and not self._interrupted:
            if self._pieces:
                if pause:
                    self._control.pause(Pause.PHRASE).result()
                if not self._interrupted:
                    yield self._handed(self._pieces.popleft())
            else:
                self._request_phrase(pause)
                ended = self._split(next(events))

    async def phrases_async(
        self, *, pause: bool = False, unit: Unit = "phrase"
    ) -> AsyncIterator[str]:
        """`phrases()` for asyncio."""
        import asyncio

        self._begin_phrases(unit)
        events, ended = self.events_async(), False
        while (self._pieces or not ended) and not self._interrupted:
            if self._pieces:
                if pause:
                    await asyncio.wrap_future(self._control.pause(Pause.PHRASE))
                if not self._interrupted:
                    yield self._handed(self._pieces.popleft())
            else:
                self._request_phrase(pause)
                ended = self._split(await anext(events))

    def pause(self, release: Literal["compute", "memory"] = "compute") -> Path | None:
        """Returns once nothing is being computed for this reply, which is within one step.

        With `release="memory"` it also moves to disk, where it outlives the model and the process.
        That file is returned, unless it is on a server.
        """
        if release not in ("compute", "memory"):
            raise SettingsError(f'release must be "compute" or "memory", not {release!r:.80}.')
        self._control.pause(Pause.USER).result()
        path = self._control.release() if release == "memory" else None
        self._show_notices(self._generation.since(self._read))
        return path

    def resume(self) -> None:
        """Goes on. A reply that was paused to disk loads its model again, if that was closed."""
        self._control.resume()

    def save(self, path: StrPath) -> None:
        """Writes the generation as it is now, for `tenuto.restore`. The reply is not affected.

        It replaces a saved generation, and no other kind of file.
        """
        check_replaceable(path, "a saved generation", is_saved)
        self._control.save(path)

    def cancel(self) -> None:
        """Stops within a step, and ends any loop over the text or its phrases with nothing more.

        The result has all that was written, and `finish_reason` "cancelled" unless it had ended.
        """
        self._cancelled = True
        self._control.cancel()

    def interrupt(self, heard: int | None = None) -> dict[str, str]:
        """Cancels, and returns the assistant's message for the history, as far as it was heard.

        That is the phrases or the text that have been handed out, or else `heard` characters.
        """
        count = None if heard is None else checks.integer("heard", heard, 0)
        self.cancel()
        events = self._generation.since(0)
        text = "".join(event.text for event in events if isinstance(event, Text))
        return {
            "role": "assistant",
            "content": text[: self._handed_chars if count is None else count].rstrip(),
        }

    def detached(self) -> Self:
        """It then goes on to its end, even if nothing refers to it."""
        self._on_drop.detach()
        return self

    def _handed(self, text: str) -> str:
        self._handed_chars += len(text)
        return text

    @property
    def _interrupted(self) -> bool:
        """Whether it was cancelled: by `cancel()`, by closing its model, or on its server."""
        return self._cancelled or self._generation.final_state == "cancelled"

    def _wait(self, index: int, deadline: float | None) -> Event:
        while True:
            left = WARN_AFTER_SECONDS if deadline is None else deadline - monotonic()
            if event := self._generation.wait(index, min(left, WARN_AFTER_SECONDS)):
                return event
            if deadline is not None and monotonic() >= deadline:
                raise TimeoutError(f"The reply is still {self.state}. Wait again, or cancel it.")
            self._warn_if_paused()

    async def _wait_async(self, index: int) -> Event:
        while not (event := await self._generation.wait_async(index, WARN_AFTER_SECONDS)):
            self._warn_if_paused()
        return event

    def _warn_if_paused(self) -> None:
        if self.state == "paused" and not self._warned:
            self._warned = True
            logging.getLogger("tenuto").warning(_STILL_PAUSED)

    def _taken(self, event: Event) -> Event:
        self._read += 1
        self._reached(self._read)
        return event

    def _reached(self, index: int) -> None:
        if self._generation.reader_reached(index):
            self._control.lift(Pause.READER)

    def _show_prompt(self, deadline: float | None) -> None:
        """Shows notices and progress until the answer starts."""
        self._shown = max(self._shown, self._read)
        with self._display() as show:
            while isinstance(event := self._wait(self._shown, deadline), _BEFORE_THE_ANSWER):
                self._shown += 1
                self._reached(self._shown)
                if isinstance(event, Notice):
                    self._show_notices([event])
                elif isinstance(event, PromptProgress):
                    show(event)

    def _show_notices(self, events: list[Event]) -> None:
        """Shows each notice once, to a caller who is not reading the events."""
        for event in events:
            if isinstance(event, Notice) and event not in self._notices_shown:
                self._notices_shown.add(event)
                with self._display() as show:
                    show(event)

    def _text_of(self, event: Event) -> str:
        if isinstance(event, Failed):
            raise event.error
        self._show_notices([event])
        return event.text if isinstance(event, Text) else ""

    def _result_of(self, final: Event) -> Result:
        self._show_notices(self._generation.since(self._read))
        self._text_of(final)  # raises if it failed
        assert isinstance(final, Done)
        if not self._cancelled:
            self._handed_chars = len(final.result.text)
        return final.result

    def _begin_phrases(self, unit: Unit) -> None:
        if unit not in ("phrase", "sentence"):
            raise SettingsError(f'unit must be "phrase" or "sentence", not {unit!r:.80}.')
        self._splitter.unit = unit

    def _request_phrase(self, pause: bool) -> None:
        if self._read and self._generation.has(self._read):
            return
        if pause:
            self._control.write_phrase(self._read, deepcopy(self._splitter).feed)
        else:
            self._control.lift(Pause.PHRASE)

    def _split(self, event: Event) -> bool:
        """Queues the phrases that `event` completes. Returns whether it was the last event."""
        self._pieces += self._splitter.feed(self._text_of(event))
        if isinstance(event, Done) and (rest := self._splitter.flush()):
            self._pieces.append(rest)
        return isinstance(event, Done)

    def _leftovers(self) -> Iterator[str]:
        """What a loop over phrases had read and not handed on."""
        while not self._cancelled and (
            text := self._pieces.popleft() if self._pieces else self._splitter.flush()
        ):
            yield self._handed(text)


def showing(progress: bool | Report) -> AbstractContextManager[Show]:
    if not callable(progress):
        return Display() if progress else nullcontext(ignore)
    return nullcontext(lambda event: None if isinstance(event, PromptProgress) else progress(event))


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else monotonic() + timeout
