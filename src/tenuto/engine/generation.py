"""The events of one generation, for threads and for asyncio alike."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from tenuto.core.events import Done, Event, Failed, GenerationState
from tenuto.core.forks import OwningProcess

Wake: TypeAlias = Callable[[], object]

END = 2**63  # as an index: the final event
MAX_UNREAD = 128  # events that a reader may be behind before the generation waits for it


class Generation:
    """A log of events. Once it has its final event, it takes no more, and repeats that one."""

    def __init__(self) -> None:
        self.final_state: GenerationState | None = None
        self._events: list[Event] = []
        self._lock = threading.Lock()
        self._waiting: dict[Wake, int] = {}  # for which index
        self._reader_at = 0  # 0: nobody has begun to read, so there is nobody to wait for
        self._held_for_reader = False
        self._owner = OwningProcess()

    @property
    def finished(self) -> bool:
        return self.final_state is not None

    def has(self, index: int) -> bool:
        return self.finished or index < len(self._events)

    def since(self, index: int) -> list[Event]:
        return self._events[index:]

    def emit(self, event: Event) -> None:
        with self._lock:
            if self.finished:
                return
            self._events.append(event)
            self.final_state = _state_after(event)
            woken = [wake for wake, index in self._waiting.items() if self.has(index)]
            for wake in woken:
                del self._waiting[wake]
        for wake in woken:
            wake()

    def reader_fell_behind(self) -> bool:
        """For the engine. If so, `reader_reached` will say when to go on."""
        with self._lock:
            self._held_for_reader |= 0 < self._reader_at <= len(self._events) - MAX_UNREAD
            return self._held_for_reader

    def reader_reached(self, index: int) -> bool:
        """Whether the generation was waiting for that, and should be resumed."""
        if not self._is_live():
            return False
        with self._lock:
            self._reader_at = max(self._reader_at, index)
            if self._held_for_reader and len(self._events) - index <= MAX_UNREAD // 2:
                self._held_for_reader = False
                return True
            return False

    def wait(self, index: int, timeout: float | None = None) -> Event | None:
        """None, if the time ran out."""
        signal = threading.Event()
        try:
            if self._subscribe(signal.set, index):
                signal.wait(timeout)
        finally:
            self._unsubscribe(signal.set)
        return self._at(index)

    async def wait_async(self, index: int, timeout: float | None = None) -> Event | None:
        import asyncio  # slow to import, and already imported by whoever gets here

        loop, signal = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(signal.set)

        timer = None if timeout is None else loop.call_later(timeout, signal.set)
        try:
            if self._subscribe(wake, index):
                await signal.wait()
        finally:
            if timer:
                timer.cancel()
            self._unsubscribe(wake)
        return self._at(index)

    def _at(self, index: int) -> Event | None:
        return self._events[min(index, len(self._events) - 1)] if self.has(index) else None

    def _subscribe(self, wake: Wake, index: int) -> bool:
        """Whether the event is yet to come. If so, `wake` will be called then."""
        if not self._is_live():
            return False
        with self._lock:
            if pending := not self.has(index):
                self._waiting[wake] = index
            return pending

    def _unsubscribe(self, wake: Wake) -> None:
        if self._owner.is_here:
            with self._lock:
                self._waiting.pop(wake, None)

    def _is_live(self) -> bool:
        """A forked process may read one that had finished. Any other would never go on there."""
        if not self.finished:
            self._owner.check()
        return self._owner.is_here


def _state_after(event: Event) -> GenerationState | None:
    if isinstance(event, Done):
        return "cancelled" if event.result.finish_reason == "cancelled" else "done"
    return "failed" if isinstance(event, Failed) else None
