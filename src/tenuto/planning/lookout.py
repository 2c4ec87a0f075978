"""Holds a loaded model to its forecast."""

from tenuto.events import Notice
from tenuto.planning.watch import Expectation, shortfall

PATIENCE_SECONDS = 2.0  # a shorter stretch says more about one interruption than about the machine
_LEAST_STEPS = 3


class Lookout:
    """Is told of each step in which one conversation alone wrote a token. It speaks only once."""

    def __init__(self, expectation: Expectation) -> None:
        self._expectation = expectation
        self._steps, self._seconds = 0, 0.0
        self._spoken = False

    def __call__(self, seconds: float, depth: int) -> Notice | None:
        self._steps, self._seconds = self._steps + 1, self._seconds + seconds
        if self._spoken or self._steps < _LEAST_STEPS or self._seconds < PATIENCE_SECONDS:
            return None
        notice = shortfall(self._expectation, self._steps / self._seconds, depth)
        self._steps, self._seconds, self._spoken = 0, 0.0, notice is not None
        return notice
