"""Which adapter a model's next step uses. All jobs in a step must have the same one."""

from time import monotonic

from tenuto.core.model import Adapter
from tenuto.engine.job import Job

TURN_SECONDS = 0.1  # each change has libllama build its graph anew


class AdapterTurns:
    def __init__(self) -> None:
        self._queue: list[Adapter | None] = []  # the first has the turn
        self._since = 0.0

    def choose(self, jobs: list[Job]) -> list[Job]:
        wanted, former = dict.fromkeys(job.need.adapter for job in jobs), self._queue[:1]
        queue = list(dict.fromkeys([*filter(wanted.__contains__, self._queue), *wanted]))
        if queue[:1] == former and monotonic() - self._since > TURN_SECONDS:
            queue = queue[1:] + queue[:1]
        if queue[:1] != former:
            self._since = monotonic()
        self._queue = queue
        return [job for job in jobs if job.need.adapter == queue[0]] if queue[1:] else jobs
