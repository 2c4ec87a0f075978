"""Times a loaded model's real steps, so that later forecasts on this machine are closer."""

import threading
from time import monotonic

from tenuto.hardware.activity import Counters, read_counters
from tenuto.hardware.machine import TimedRun
from tenuto.hosting.performance import this_machine
from tenuto.hosting.performance.expectation import FAR_BELOW
from tenuto.memory.forecast import likeness
from tenuto.memory.planner import Plan

STRETCH_SECONDS = 1.0  # of steps, for one measurement
REST_SECONDS = 60.0  # between two measurements


class Stopwatch:
    """For one kind of step: "generation" or "prompt"."""

    def __init__(self, plan: Plan, kind: str) -> None:
        self._plan, self._kind = plan, kind
        self._due = 0.0
        self._start: Counters | None = None
        self._steps: list[tuple[int, int, float]] = []

    def add(self, tokens: int, depth: int, seconds: float) -> None:
        if monotonic() < self._due:
            return
        self._steps.append((tokens, depth + tokens // 2, seconds))
        computed = sum(step[2] for step in self._steps)
        if not self._start or monotonic() - self._start.seconds > computed + STRETCH_SECONDS:
            # After a long gap, the counters would say too little about the steps' own time.
            self._start, self._steps = read_counters(), []
        elif computed >= STRETCH_SECONDS:
            stretch = (self._start, read_counters(), self._steps)
            self._due, self._start, self._steps = monotonic() + REST_SECONDS, None, []
            threading.Thread(None, self._learn, "tenuto-learning", stretch, daemon=False).start()

    def _learn(self, start: Counters, end: Counters, steps: list[tuple[int, int, float]]) -> None:
        """A run that is far too slow is a fault to be explained, and no lesson."""
        plan, is_prompt = self._plan, self._kind == "prompt"
        speed = plan.forecast.speed
        predicted = measured = 0.0
        for tokens, depth, seconds in steps:
            predicted += sum(speed.step_seconds(tokens, 1, depth, prompt=is_prompt).values())
            measured += seconds + speed.sampling_seconds * (not is_prompt)
        quiet = not this_machine.is_disturbed(end.since(start), plan.forecast.threads)
        if quiet and (ratio := predicted / measured) > FAR_BELOW:
            this_machine.remember_run(
                plan.machine, TimedRun(likeness(plan.main), self._kind, ratio)
            )
