"""A lock that lets one model of this process compute at a time, for one step each.

Every model computes on all the cores, and its threads wait for each other by spinning. Two at
once would not halve each other's speed but all but stop each other.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from tenuto.core import forks

Rest: TypeAlias = Callable[[], None]  # stops this thread's workers before others start


class _Queue:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.threads: deque[int] = deque()  # the first is computing
        self._moved = threading.Condition()

    def join(self, rest: Rest) -> None:
        thread = threading.get_ident()
        with self._moved:
            self.threads.append(thread)
            if self.threads[0] != thread:
                rest()
                self._moved.wait_for(lambda: self.threads[0] == thread)

    def leave(self, rest: Rest) -> None:
        with self._moved:
            self.threads.remove(threading.get_ident())
            if self.threads:
                rest()
                self._moved.notify_all()


_queue = _Queue()
forks.in_child(_queue.clear)


@contextmanager
def held(rest: Rest) -> Iterator[None]:
    """Holds the lock during the block. Threads get it in the order in which they asked."""
    try:
        _queue.join(rest)
        yield
    finally:
        _queue.leave(rest)


@contextmanager
def released(rest: Rest) -> Iterator[None]:
    """If this thread holds the lock, lets go of it during the block, and then queues again."""
    if threading.get_ident() not in _queue.threads.copy():
        yield
        return
    try:
        _queue.leave(rest)
        yield
    finally:
        _queue.join(rest)


def is_held() -> bool:
    """Whether any model of this process is computing."""
    return bool(_queue.threads)
