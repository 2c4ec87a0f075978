"""Models take turns on the processor, a step each.

Every model computes on all the cores, and its threads wait for each other by spinning. Two at
once would not halve each other's speed but all but stop each other.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from tenuto.core import forks

Rest: TypeAlias = Callable[[], None]  # ends this thread's workers, when another's are to run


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
def turn(rest: Rest) -> Iterator[None]:
    """First come, first served."""
    try:
        _queue.join(rest)
        yield
    finally:
        _queue.leave(rest)


@contextmanager
def aside(rest: Rest) -> Iterator[None]:
    """If this thread has the turn, others may compute during the block. It then queues again."""
    if threading.get_ident() not in _queue.threads.copy():
        yield
        return
    try:
        _queue.leave(rest)
        yield
    finally:
        _queue.join(rest)


def is_taken() -> bool:
    """Whether any model of this process is computing."""
    return bool(_queue.threads)
