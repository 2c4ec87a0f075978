"""Finds out whose fault it is when a step yields NaN.

NaN stays in KV cells, where others borrow it, and llama.cpp's own attention spreads it even from
cells that are masked or free. So the pool is wiped, and all who had cells catch up one at a time.
Only NaN that a job computes again, alone in a wiped pool, is its own and goes to its decoder.
"""

from collections.abc import Iterable

from tenuto.core.model import Span
from tenuto.engine.job import Job


class Quarantine:
    def __init__(self) -> None:
        self._suspects: list[Job] = []
        self._alone: Job | None = None  # nobody else has had a step since the wipe

    def isolate(self, jobs: list[Job]) -> list[Job]:
        """Those of `jobs` who may share the next step."""
        return next(([job] for job in self._suspects if job in jobs), jobs)

    def passed(self, plan: dict[Job, Span]) -> None:
        """After a step without NaN. A span with no rows has proved nothing yet."""
        for job, span in plan.items() if self._suspects else ():
            if job is not self._alone:
                self._alone = None
            if span.rows:
                self.dismiss(job)

    def failed(self, plan: dict[Job, Span], broken: list[Job], holders: Iterable[Job]) -> list[Job]:
        """After a step with NaN, and a wipe. Returns those who must try again."""
        if list(plan) == [self._alone]:
            self._suspects, self._alone = [], None
            return []
        self._suspects, self._alone = list(dict.fromkeys((*broken, *holders))), broken[0]
        return broken

    def dismiss(self, job: Job) -> None:
        if job in self._suspects:
            self._suspects.remove(job)
        if job is self._alone:
            self._alone = None
