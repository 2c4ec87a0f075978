"""The step loop. One thread owns all mutable state; others only post commands and read events."""

import logging
import threading
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue

from tenuto.decoding.decoder import Decoder
from tenuto.engine.generation import Generation
from tenuto.engine.job import Job
from tenuto.engine.runner import Runner
from tenuto.errors import EngineError, TenutoError
from tenuto.model import Model
from tenuto.sequence import Sequence

CLOSED = "This model has been closed. Load it again."

_log = logging.getLogger("tenuto")


class Engine:
    """Every generation that is submitted ends with exactly one final event."""

    def __init__(self, models: Iterable[Model]) -> None:
        self.runners = {model: Runner(model) for model in models}
        self._jobs: dict[Generation, Job] = {}  # oldest first
        # A SimpleQueue may be written from a finalizer, even one that interrupts another write.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._accepting = threading.RLock()
        self._closed = False

    def submit(self, sequence: Sequence, decoder: Decoder, generation: Generation) -> None:
        with self._accepting:
            if self._closed:
                raise EngineError(CLOSED)
            self._commands.put(lambda: self._start(Job(sequence, decoder, generation)))

    def cancel(self, generation: Generation) -> None:
        """Takes effect after the current step. Harmless once the generation has ended."""
        self._commands.put(lambda: self._cancel([generation]))

    def close(self) -> None:
        """Cancels all generations, and makes `run` return."""
        with self._accepting:
            self._closed = True
            self._commands.put(lambda: self._cancel(list(self._jobs)))

    def run(self) -> None:
        """The engine's thread. With nothing to compute, it sleeps."""
        while True:
            while self.step():
                pass
            for model in self.runners:
                model.rest()
            if self._closed and self._commands.empty():
                return
            self._commands.get()()

    def step(self) -> bool:
        """Obeys the commands, then computes one step of the model that the oldest job needs."""
        while not self._commands.empty():
            self._commands.get()()
        if not self._jobs:
            return False

        runner = self.runners[next(iter(self._jobs.values())).need.model]
        involved = [job for job in self._jobs.values() if job.need.model is runner.model]
        try:
            plan = runner.plan(involved)
            involved = list(plan)
            results = runner.forward(plan)
        except Exception as error:
            for job in involved:
                self._fail(job, error)
            return True

        for (job, span), logits in zip(plan.items(), results, strict=True):
            job.computed(span.start + len(span.tokens))
            if span.rows:
                self._advance(job, partial(job.receive, logits))
        return True

    def _start(self, job: Job) -> None:
        self._jobs[job.generation] = job
        self._advance(job, job.start_round)

    def _cancel(self, generations: list[Generation]) -> None:
        for generation in generations:
            if job := self._jobs.get(generation):
                self._advance(job, partial(job.finish, "cancelled"))

    def _advance(self, job: Job, action: Callable[[], None]) -> None:
        """Whatever goes wrong in one job ends that job alone."""
        try:
            action()
        except Exception as error:
            self._fail(job, error)
        else:
            if job.finished:
                self._retire(job)

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, TenutoError):
            _log.debug("A generation failed", exc_info=error)
            cause, error = error, EngineError(f"Tenuto failed: {error!r}. Please report this bug.")
            error.__cause__ = cause
        job.fail(error)
        self._retire(job)

    def _retire(self, job: Job) -> None:
        del self._jobs[job.generation]
        for runner in self.runners.values():
            runner.release(job)
