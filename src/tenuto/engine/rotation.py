"""Which of an engine's models computes the next step."""

from collections.abc import Collection

from tenuto.engine.job import Job
from tenuto.engine.runner import Runner


class Rotation:
    """The models that have work get equal shares of the time. Jobs come in order of precedence."""

    def choose(self, runners: Collection[Runner], jobs: list[Job]) -> tuple[Runner, list[Job]]:
        """With the jobs that it admits."""
        admitted = {runner: runner.admit(runner.claimants(jobs)) for runner in runners}
        busy = [r for r in runners if any(job.need.model is r.model for job in admitted[r])]
        chosen = min(busy, key=lambda runner: runner.lead_ns)
        least_ns = chosen.lead_ns
        for runner in runners:
            runner.lead_ns = runner.lead_ns - least_ns if runner in busy else 0
        return chosen, admitted[chosen]

    def make_way(self, chosen: Runner, runners: Collection[Runner]) -> None:
        """Before the step. Models that fit in memory together have nothing to do."""

    def rivals(self, chosen: Runner, jobs: list[Job]) -> list[Job]:
        """The jobs that compete for a step of `chosen`: those left out of it have waited."""
        return [job for job in jobs if job.need.model is chosen.model]
