"""A lock that lets one model of this process compute at a time, for one step each.

Every model computes on all the cores, and its threads wait for each other by spinning. Two at
once would not halve each other's speed but all but stop each other.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

from tenuto.core import forks

StopWorkers: TypeAlias = Callable[[], None]  # is called before another thread starts to compute


class _Queue:
    def __init__(self) -> None:
        self.threads: deque[int] = deque()  # the first is computing
        self._moved = threading.Condition()

    def join(self, stop_workers: StopWorkers) -> None:
        thread = threading.get_ident()
        with self._moved:
            self.threads.append(thread)
            if self.threads[0] != thread:
                stop_workers()
                self._moved.wait_for(lambda: self.threads[0] == thread)

    def leave(self, stop_workers: StopWorkers) -> None:
        with self._moved:
            self.threads.remove(threading.get_ident())
            if self.threads:
                stop_workers()
                self._moved.notify_all()


_queue = _Queue()
forks.in_child(partial(_Queue.__init__, _queue))


@contextmanager
def held(stop_workers: StopWorkers) -> Iterator[None]:
    """Holds the lock during the block. Threads get it in the order in which they asked."""
    try:
        _queue.join(stop_workers)
        yield
    finally:
        _queue.leave(stop_workers)


@contextmanager
def released(stop_workers: StopWorkers) -> Iterator[None]:
    """If this thread holds the lock, lets go of it during the block, and then queues again."""
    if threading.get_ident() not in _queue.threads.copy():
        yield
        return
    try:
        _queue.leave(stop_workers)
        yield
    finally:
        _queue.join(stop_workers)
