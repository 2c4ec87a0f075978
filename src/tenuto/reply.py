"""An answer that is being written."""

import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import AbstractContextManager
from time import monotonic
from typing import Any, Self, TypeAlias

from tenuto.engine.generation import END, Generation
from tenuto.events import Done, Event, Failed, Notice, Progress, PromptProgress, Result, Text

Show: TypeAlias = Callable[[Progress | Notice | PromptProgress], None]


class Reply:
    """Iterate over it, with `for` or `async for`, to get the text as it comes. A second loop goes
    on where the first one stopped.

    It is cancelled by `cancel()`, at the end of its `with` block, or when nothing refers to it.
    """

    def __init__(
        self,
        generation: Generation,
        cancel: Callable[[], None],
        display: Callable[[], AbstractContextManager[Show]],
    ) -> None:
        self._generation = generation
        self._cancel = weakref.finalize(self, cancel)
        self._display = display
        self._read = 0  # events handed to the caller
        self._shown = 0  # events handed to the display

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[str]:
        self._show_prompt(None)
        yield from filter(None, map(_text_of, self.events()))

    async def __aiter__(self) -> AsyncIterator[str]:
        async for event in self.events_async():
            if isinstance(event, Notice):
                with self._display() as show:
                    show(event)
            elif text := _text_of(event):
                yield text

    def __await__(self) -> Generator[Any, None, Result]:
        """`await reply` is `result()` for asyncio."""
        final = yield from self._generation.wait_async(END).__await__()
        return _result_of(final)

    def cancel(self) -> None:
        """Stops within a step. The result has the text so far, and `finish_reason` "cancelled"."""
        self._cancel()

    def events(self, timeout: float | None = None) -> Iterator[Event]:
        """Everything that happens, up to `Done` or `Failed`. `timeout`: seconds for each event."""
        while True:
            event = self._generation.wait(self._read, timeout)
            self._read += 1
            yield event
            if isinstance(event, Done | Failed):
                return

    async def events_async(self) -> AsyncIterator[Event]:
        """`events()` for asyncio."""
        while True:
            event = await self._generation.wait_async(self._read)
            self._read += 1
            yield event
            if isinstance(event, Done | Failed):
                return

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the whole answer. After a TimeoutError, the answer goes on."""
        deadline = None if timeout is None else monotonic() + timeout
        self._show_prompt(deadline)
        return _result_of(self._generation.wait(END, _until(deadline)))

    def _show_prompt(self, deadline: float | None) -> None:
        """Shows notices and progress until the answer starts."""
        self._shown = max(self._shown, self._read)
        with self._display() as show:
            while isinstance(
                event := self._generation.wait(self._shown, _until(deadline)),
                Notice | PromptProgress,
            ):
                self._shown += 1
                show(event)


def _until(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - monotonic()


def _text_of(event: Event) -> str:
    if isinstance(event, Failed):
        raise event.error
    return event.text if isinstance(event, Text) else ""


def _result_of(final: Event) -> Result:
    if isinstance(final, Failed):
        raise final.error
    assert isinstance(final, Done)
    return final.result
