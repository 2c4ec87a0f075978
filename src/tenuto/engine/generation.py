"""The caller's end of a generation: its events, for threads and for asyncio alike."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from tenuto.events import Done, Event, Failed

Wake: TypeAlias = Callable[[], object]

END = 2**63  # as an index: the final event


class Generation:
    """A log that the engine's thread appends to. Past its end, a finished log repeats its last."""

    def __init__(self) -> None:
        self.finished = False
        self._events: list[Event] = []
        self._lock = threading.Lock()
        self._waiting: dict[Wake, int] = {}  # for which index

    def emit(self, event: Event) -> None:
        with self._lock:
            self._events.append(event)
            self.finished = isinstance(event, Done | Failed)
            woken = [wake for wake, index in self._waiting.items() if self._has(index)]
            for wake in woken:
                del self._waiting[wake]
        for wake in woken:
            wake()

    def wait(self, index: int, timeout: float | None = None) -> Event:
        signal = threading.Event()
        try:
            if self._subscribe(signal.set, index) and not signal.wait(timeout):
                raise TimeoutError("The model is still at work. Wait again, or cancel the reply.")
        finally:
            self._unsubscribe(signal.set)
        return self._at(index)

    async def wait_async(self, index: int) -> Event:
        import asyncio  # slow to import, and already imported by whoever gets here

        loop, signal = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(signal.set)

        try:
            if self._subscribe(wake, index):
                await signal.wait()
        finally:
            self._unsubscribe(wake)
        return self._at(index)

    def _has(self, index: int) -> bool:
        return self.finished or index < len(self._events)

    def _at(self, index: int) -> Event:
        return self._events[min(index, len(self._events) - 1)]

    def _subscribe(self, wake: Wake, index: int) -> bool:
        """Whether the event is yet to come. If so, `wake` will be called then."""
        with self._lock:
            if pending := not self._has(index):
                self._waiting[wake] = index
            return pending

    def _unsubscribe(self, wake: Wake) -> None:
        with self._lock:
            self._waiting.pop(wake, None)
