"""Models take turns on the processor, a step each.

Every model computes on all the cores, and its threads wait for each other by spinning. Two at
once would not halve each other's speed but all but stop each other.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_line: deque[object] = deque()  # the first is computing
_moved = threading.Condition()


@contextmanager
def turn(rest: Callable[[], None]) -> Iterator[None]:
    """First come, first served. `rest` ends this thread's workers when another's are to run."""
    place = object()
    try:
        with _moved:
            _line.append(place)
            if _line[0] is not place:
                rest()
                _moved.wait_for(lambda: _line[0] is place)
        yield
    finally:
        with _moved:
            _line.remove(place)
            if _line:
                rest()
                _moved.notify_all()
