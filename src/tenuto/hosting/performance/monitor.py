"""Holds a loaded model to its forecast."""

import threading

from tenuto.core.events import Notice
from tenuto.core.model import Span
from tenuto.hosting.performance.expectation import Expectation, falls_short, shortfall
from tenuto.hosting.performance.learning import Stopwatch
from tenuto.memory.forecast import learns_from_runs

PATIENCE_SECONDS = 2.0  # a shorter stretch says more about one interruption than about the machine
_LEAST_STEPS = 3


class SpeedMonitor:
    """Is told of each step that one conversation had to itself. It speaks only once.

    The cause is looked for on a thread of its own, and a later step gets the notice.
    """

    def __init__(self, expectation: Expectation) -> None:
        self._expectation = expectation
        self._steps, self._seconds = 0, 0.0
        self._alarmed = False
        self._notice: Notice | None = None
        plan = expectation.plan
        usual = plan.options.threads in (None, plan.machine.threads) and not plan.machine.disturbed
        learns = expectation.measured and usual and learns_from_runs(plan.main)
        self._stopwatches = {
            kind: Stopwatch(plan, kind) for kind in ("generation", "prompt") if learns
        }

    def __call__(self, span: Span, seconds: float) -> Notice | None:
        tokens = len(span.tokens)
        kind = "generation" if tokens == 1 else "prompt" if span.rows <= 1 else "draft"
        if stopwatch := self._stopwatches.get(kind):
            stopwatch.add(tokens, span.start, seconds)
        return self._judge(seconds, span.start) if kind == "generation" else None

    def _judge(self, seconds: float, depth: int) -> Notice | None:
        if notice := self._notice:
            self._notice = None
            return notice
        self._steps, self._seconds = self._steps + 1, self._seconds + seconds
        if self._alarmed or self._steps < _LEAST_STEPS or self._seconds < PATIENCE_SECONDS:
            return None
        run = self._steps / self._seconds, depth
        self._steps, self._seconds = 0, 0.0
        if falls_short(self._expectation, *run):
            self._alarmed = True
            threading.Thread(None, self._diagnose, "tenuto-diagnosis", run, daemon=True).start()
        return None

    def _diagnose(self, tokens_per_second: float, depth: int) -> None:
        self._notice = shortfall(self._expectation, tokens_per_second, depth)
