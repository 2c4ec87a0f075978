"""The main stream, read with a time limit, and never further than its reader has come."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeAlias, TypeVar

from tenuto.api.reply import Reply
from tenuto.core import checks
from tenuto.core.events import Done, Event, Failed, Text

Stream: TypeAlias = Reply | Iterable[str]
_T = TypeVar("_T")
_END = object()


class Main:
    """Iterating gives its events, and None after each `patience` seconds without one."""

    def __init__(self, stream: Stream | Callable[[], Stream], patience: float) -> None:
        self._stream, self._patience = stream, patience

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
                event = next(reply.events(self._patience))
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
        while not wait([future], self._patience).done:
            yield None


def in_background(function: Callable[[], _T]) -> Future[_T]:
    """Unlike an executor's, this thread does not keep the process alive while a server hangs."""
    future: Future[_T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name="tenuto-stream", daemon=True).start()
    return future
