"""How other threads reach the engine's."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from tenuto.core.forks import OwningProcess

_T = TypeVar("_T")


class Commands:
    """Any thread may post, and one obeys. Once that has stopped, a command runs where it is posted.

    A finalizer may post in the middle of anything, which both the queue and the lock allow. In a
    forked process, where it would clean up what is the parent's, `post` does nothing.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # no other thread posts while it is held
        self._queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._stopped = False
        self.owner = OwningProcess()

    def post(self, command: Callable[[], object]) -> None:
        if not self.owner.is_here:
            return
        with self.lock:
            if self._stopped:
                command()
            else:
                self._queue.put(command)

    def call(self, command: Callable[[], _T]) -> "Future[_T]":
        self.owner.check()
        future: Future[_T] = Future()
        future.set_running_or_notify_cancel()

        def answer() -> None:
            try:
                future.set_result(command())
            except Exception as error:
                future.set_exception(error)

        self.post(answer)
        return future

    def empty(self) -> bool:
        return self._queue.empty()

    def obey(self) -> None:
        while not self._queue.empty():
            self._queue.get()()

    def obey_next(self, timeout: float | None) -> None:
        with suppress(Empty):
            self._queue.get(timeout=timeout)()

    def stop(self) -> None:
        with self.lock:
            self._stopped = True
            self.obey()
