"""The step loop. One thread owns all mutable state; others only post commands and read events."""

import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TypeAlias

from tenuto.core.errors import EngineError, LimitError
from tenuto.core.events import Notice, Stats, Text
from tenuto.core.model import Logits, Model, Span, State
from tenuto.core.options import Limits
from tenuto.core.sequence import Sequence
from tenuto.decoding.pace import Pace
from tenuto.engine import scheduler
from tenuto.engine.commands import Commands
from tenuto.engine.job import Job, Pause
from tenuto.engine.prompts.cache import PromptCache
from tenuto.engine.rotation import Rotation
from tenuto.engine.runner import Runner

Monitor: TypeAlias = Callable[[Span, float], Notice | None]  # a step's only span, and its seconds

CLOSED = "This model has been closed. Load it again."
IDLE_SECONDS = 3.0  # without work, after which long conversations are copied to disk
_CLOSING_SECONDS = 10.0  # for copying all the others

_log = logging.getLogger("tenuto")


class Engine:
    """Every job ends with exactly one final event, unless it was swapped out to outlive the engine.

    `submit`, `post`, `call` and `close` are for any thread. The other methods are commands: they
    run between steps, through `post` or `call`, and are harmless for a job that has ended.

    The first model that is added is the main one.
    """

    def __init__(
        self, limits: Limits, monitor: Monitor | None = None, rotation: Rotation | None = None
    ) -> None:
        self.runners: dict[Model, Runner] = {}
        self._rotation = rotation or Rotation()
        self.closed = False
        self.limits = limits
        self._monitor = monitor
        self.step_began: float | None = None  # None while it sleeps; any thread may look
        self._write_at: float | None = None
        self._ready: dict[Job, int] = {}  # with their places in the order of arrival
        self._paused: dict[Job, int] = {}
        self._submitted = self._started = 0
        self._commands = Commands()
        self.post, self.call = self._commands.post, self._commands.call
        self.owner = self._commands.owner

    def submit(self, job: Job) -> None:
        self.owner.check()
        with self._commands.lock:
            if self.closed:
                raise EngineError(CLOSED)
            most = self.limits.max_queue + max(model.capacity.slots for model in self.runners)
            if self._submitted - self._started + len(self._ready) >= most:
                raise LimitError(
                    f"The queue is full: {most} generations are running or waiting. "
                    "Try again later, or raise max_queue."
                )
            self._submitted += 1
            self.post(partial(self._start, job))

    def close(self) -> None:
        """Ends all jobs, and makes `run` return."""
        with self._commands.lock:
            self.closed = True
            self.post(self._abandon_all)

    def run(self) -> None:
        """The engine's thread. Even if a bug ends it, nobody is left waiting."""
        try:
            while self._work_then_sleep():
                pass
            deadline = monotonic() + _CLOSING_SECONDS
            self._write_idle(lambda: monotonic() > deadline, all_of_it=True)
        except Exception as error:
            _log.exception("The engine failed")
            for job in self._jobs:
                job.fail(error)
        finally:
            with self._commands.lock:
                self.closed = True
                self.runners, self._ready, self._paused = {}, {}, {}  # the models are about to go
                self._commands.stop()
                self._abandon_all()

    def add(self, model: Model, pace: Pace, prompts: PromptCache | None = None) -> None:
        """`pace` is told of the model's steps."""
        runner = Runner(model, pace, prompts, main=not self.runners)
        self.runners = self.runners | {model: runner}  # other threads may be reading the old one

    def step(self) -> bool:
        """Obeys the commands, then plans, runs and records one step. False if there is no work."""
        self._commands.obey()
        self._swap_out_overdue()
        if not self._ready:
            return False

        jobs = self._by_precedence()
        runner, served = self._rotation.choose(self.runners.values(), jobs)
        plan: dict[Job, Span] = {}
        try:
            plan = self._plan(runner, jobs, served)
            results = runner.forward(plan) if plan else {}
        except Exception as error:
            for job in plan or [job for job in jobs if job.need.model is runner.model]:
                self._fail(job, error)
        else:
            self._record(runner, plan, results)
            if waiting := runner.encoding:
                self._advance(waiting, partial(runner.encode, waiting, after_step=bool(plan)))
        return True

    def pause(self, job: Job, reason: Pause) -> None:
        if job in self._ready and len(self._paused) >= self.limits.max_paused:
            raise LimitError(
                f"{len(self._paused)} generations are paused already, so this one goes on. "
                "Resume or cancel some, or raise max_paused."
            )
        self._hold(job, reason)

    def resume(self, job: Job, reasons: frozenset[Pause]) -> bool:
        """False, and nothing changes, if the job has outlived this engine."""
        if Pause.PHRASE in reasons:
            job.phrase_ends, job.at_phrase_end = None, False
        if job not in self._paused:
            return job.finished or job in self._ready
        job.resume(reasons)
        if not job.pauses:
            job.lasting = False
            if job.swapped_out:
                job.pause(Pause.LOADING)
                job.swap.fetch(lambda state: self.post(partial(self._swap_in, job, state)))
            else:
                self._ready[job] = self._paused.pop(job)
        return True

    def write_phrase(self, job: Job, read: int, ends: Callable[[str], object]) -> None:
        """Runs until `ends` says so of the text from event `read` on. A reader who paused the job
        only on seeing that text would have to wait for the step that had begun meanwhile."""
        unread = [event.text for event in job.generation.since(read) if isinstance(event, Text)]
        if ends("".join(unread)):
            return
        self.resume(job, frozenset({Pause.PHRASE}))
        job.phrase_ends = ends

    def swap_out(self, job: Job, *, lasting: bool = False) -> None:
        """Moves a paused job's state out of memory."""
        if job.pauses and not job.finished:
            try:
                job.swap.put(*self.snapshot(job))
            except MemoryError:  # for the copy of its state, which is only a cache
                job.swap.put(job.sequence.copy(), None)
            job.state, job.swapped_out = None, True
            job.lasting |= lasting
            self._release(job, keep=False)

    def snapshot(self, job: Job) -> tuple[Sequence, State | None]:
        """With the main model's state, if that is in memory."""
        state = self._main.export(job) if self.runners else None
        return job.sequence.copy(), state or job.state

    def cancel(self, job: Job) -> None:
        if not job.finished:
            self._advance(job, partial(job.finish, "cancelled"))

    def abandon(self, job: Job) -> None:
        """Cancels a job, unless it is to last: that stays in its file, for another engine."""
        if job.lasting:
            self._paused.pop(job, None)
        elif not job.finished:
            job.finish("cancelled")
            self._retire(job, unfinished=True)

    def forget_prompts(self) -> None:
        """All that no generation is using, in the pools, in RAM and on disk."""
        for runner in self.runners.values():
            runner.cache.discard_idle()

    def stats(self) -> Stats:
        runners, running = self.runners.values(), sum(job.running for job in self._ready)
        return Stats(
            running=running,
            queued=len(self._ready) - running,
            paused=len(self._paused),
            cells_used=sum(runner.cache.cells_used for runner in runners),
            cells=sum(model.capacity.cells for model in self.runners),
            tokens_computed=sum(runner.tokens_computed for runner in runners),
        )

    def cells_used(self, model: Model) -> int:
        """Any thread may look."""
        runner = self.runners.get(model)
        return runner.cache.cells_used if runner else 0

    def copies_bytes_of(self, model: Model) -> int:
        """What its prompt cache has in RAM. Any thread may look."""
        prompts = runner.cache.prompts if (runner := self.runners.get(model)) else None
        return prompts.copies.in_ram_bytes if prompts else 0

    @property
    def _main(self) -> Runner:
        return next(iter(self.runners.values()))

    @property
    def _jobs(self) -> dict[Job, int]:
        return self._ready | self._paused

    def _work_then_sleep(self) -> bool:
        """Until the next command. Returns False if there will be none."""
        self.step_began = monotonic()
        while self.step():
            self.step_began = monotonic()
            self._write_at = self.step_began + IDLE_SECONDS
        self.step_began = None
        for model in self.runners:
            model.rest()
        with self._commands.lock:
            if self.closed and self._commands.empty():
                return False
        waits = (self._swap_out_overdue(), self._write_overdue())
        self._commands.obey_next(min((wait for wait in waits if wait is not None), default=None))
        return True

    def _write_overdue(self) -> float | None:
        """Returns the seconds until it is time to. Any command interrupts it."""
        if self._write_at is None:
            return None
        if (wait := self._write_at - monotonic()) > 0:
            return wait
        if self._write_idle(lambda: not self._commands.empty(), all_of_it=False):
            self._write_at = None
        return 0

    def _write_idle(self, interrupted: Callable[[], bool], *, all_of_it: bool) -> bool:
        caches = (runner.cache for runner in self.runners.values())
        return all(cache.write_idle(interrupted, all_of_it=all_of_it) for cache in caches)

    def _plan(self, runner: Runner, jobs: list[Job], served: list[Job]) -> dict[Job, Span]:
        self._rotation.make_way(runner, self.runners.values())
        plan = runner.plan(self._admit(runner, jobs, served))
        for job in self._rotation.rivals(runner, jobs):
            job.waited_steps += job not in plan
        return plan

    def _record(self, runner: Runner, plan: dict[Job, Span], results: dict[Job, Logits]) -> None:
        if self._monitor and runner is self._main and len(plan) == 1:
            ((job, span),) = plan.items()
            if notice := self._monitor(span, runner.step_seconds):
                job.generation.emit(notice)
        for job, logits in results.items():
            self._advance(job, partial(job.advance, plan[job], logits))
            if job.generation.reader_fell_behind():
                self._hold(job, Pause.READER)
            if job.at_phrase_end and len(self._paused) < self.limits.max_paused:
                self._hold(job, Pause.PHRASE)

    def _start(self, job: Job) -> None:
        job.resume(frozenset({Pause.LOADING}))  # an earlier engine's
        (self._paused if job.pauses else self._ready)[job] = self._started
        self._started += 1
        self._advance(job, job.start_round)

    def _abandon_all(self) -> None:
        for job in self._jobs:
            self.abandon(job)

    def _hold(self, job: Job, reason: Pause) -> None:
        if not job.finished:
            job.pause(reason)
        if job in self._ready:
            self._paused[job] = self._ready.pop(job)

    def _swap_in(self, job: Job, state: State | None) -> None:
        """If the job was paused again meanwhile, its state stays where it is."""
        if job.pauses == {Pause.LOADING}:
            job.state, job.swapped_out = state, False
        self.resume(job, frozenset({Pause.LOADING}))

    def _by_precedence(self) -> list[Job]:
        jobs = sorted(self._ready, key=self._ready.__getitem__)
        claims = [(job.sequence.settings.priority, job.waited_steps) for job in jobs]
        return [jobs[index] for index in scheduler.precedence(claims)]

    def _admit(self, runner: Runner, jobs: list[Job], served: list[Job]) -> list[Job]:
        """Who must give up cells catches up later: from disk if paused, else by computing."""
        paused = sorted(filter(self._paused.__contains__, runner.slots), key=lambda j: -j.paused_at)
        admitted = set(served)
        if paused:
            admitted.update(runner.admit(served + paused))
        for job in [job for job in runner.slots if job not in admitted]:
            self.swap_out(job)
            runner.release(job)
        for job in runner.claimants(jobs):
            job.admit(job in admitted)
        return [job for job in served if job.need.model is runner.model]

    def _swap_out_overdue(self) -> float | None:
        """Returns the seconds until the next one is."""
        now, waits = monotonic(), []
        for job in self._paused:
            if not job.swapped_out:
                if (wait := job.paused_at + self.limits.pause_memory_seconds - now) > 0:
                    waits.append(wait)
                else:
                    self._advance(job, partial(self.swap_out, job))
                    return 0
        return min(waits, default=None)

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
        job.fail(error)
        self._retire(job, unfinished=True)

    def _retire(self, job: Job, *, unfinished: bool = False) -> None:
        self._ready.pop(job, None)
        self._paused.pop(job, None)
        self._release(job, keep=True)
        job.state = None
        job.swap.discard(unfinished=unfinished)

    def _release(self, job: Job, *, keep: bool) -> None:
        job.running = False
        for runner in self.runners.values():
            runner.release(job, keep=keep)
