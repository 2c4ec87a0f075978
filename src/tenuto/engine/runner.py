"""One model's step: plan, forward, hand out the logits."""

from time import perf_counter_ns

from tenuto.engine import scheduler
from tenuto.engine.cache import Cache, Lease
from tenuto.engine.job import Job
from tenuto.model import Logits, Model, Span

STEP_MS = 500  # how long a cancel or a progress bar may have to wait
SHARED_STEP_MS = 150  # how long a stream may have to wait for somebody else's prompt
_PACE_TOKENS = 16  # smaller steps are bound by memory, and say little about larger ones


class Runner:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.cache = Cache(model)
        self._leases: dict[Job, Lease] = {}
        self._ns_per_token = 0

    def release(self, job: Job) -> None:
        if lease := self._leases.pop(job, None):
            self.cache.release(lease)

    def plan(self, jobs: list[Job]) -> dict[Job, Span]:
        """The next step for `jobs`, which all need this model and are in order of precedence.

        One who does not fit any more loses its cells, and catches up when there is room again.
        """
        capacity = self.model.capacity
        demands = [scheduler.Demand(len(job.need.tokens), job in self._leases) for job in jobs]
        admitted = jobs[: scheduler.admit(demands, capacity.cells, capacity.slots)]
        for job in self._leases.keys() - admitted:
            self.release(job)

        starts = [self._align(job) for job in admitted]
        work = [
            scheduler.Work(len(job.need.tokens) - start, job.need.rows)
            for job, start in zip(admitted, starts, strict=True)
        ]
        streaming = sum(rows for missing, rows in work if missing == rows)
        budget_ms = SHARED_STEP_MS if streaming else STEP_MS
        tokens = scheduler.step_tokens(
            self._ns_per_token, budget_ms, streaming, capacity.step_tokens
        )
        grants = scheduler.allot(work, tokens, capacity.step_rows)
        return {
            job: Span(
                self._leases[job].slot,
                start,
                job.need.tokens[start : start + count],
                rows if count == missing else 0,
            )
            for job, start, (missing, rows), count in zip(
                admitted, starts, work, grants, strict=True
            )
            if count
        }

    def forward(self, plan: dict[Job, Span]) -> list[Logits]:
        self.cache.extend([(self._leases[job], span) for job, span in plan.items()])
        started_ns = perf_counter_ns()
        try:
            logits = self.model.forward(list(plan.values()))
        except BaseException:
            for job in plan:
                self.cache.forget(self._leases[job])
            raise
        tokens = sum(len(span.tokens) for span in plan.values())
        if tokens >= _PACE_TOKENS:
            self._ns_per_token = (perf_counter_ns() - started_ns) // tokens
        return logits

    def _align(self, job: Job) -> int:
        need = job.need
        if job in self._leases:
            return self.cache.align(self._leases[job], need.tokens, need.rows)
        self._leases[job] = self.cache.lease(need.tokens)
        cached = self._align(job)
        job.computed(cached)
        return cached
