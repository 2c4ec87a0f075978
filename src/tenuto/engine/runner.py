"""One model's step: who holds cells, what is computed, and the call that computes it."""

from dataclasses import replace
from functools import partial
from time import perf_counter_ns

from tenuto.core import compute_lock
from tenuto.core.image_tokens import whole
from tenuto.core.model import Logits, Model, Span, State, Tile
from tenuto.core.sharing import Owner, common_prefix
from tenuto.decoding.pace import Pace
from tenuto.decoding.sampling import is_sound
from tenuto.engine import scheduler
from tenuto.engine.adapter_turns import AdapterTurns
from tenuto.engine.cache import Cache, Slot
from tenuto.engine.job import Job
from tenuto.engine.prompts.cache import PromptCache
from tenuto.engine.quarantine import Quarantine

STEP_MS = 500  # how long a pause, a cancel or a progress bar may have to wait
SHARED_STEP_MS = 120  # how long a stream may have to wait for somebody else's prompt
_LEAST_ENCODING_MS = 20  # between two steps
_TWIN_TOKENS = 16  # fewer are not worth waiting a step for


class Runner:
    def __init__(
        self, model: Model, pace: Pace, prompts: PromptCache | None, *, main: bool
    ) -> None:
        self.model = model
        self._pace = pace
        self.lead_ns = 0  # of computing, over the other models that are wanted
        self.cache = Cache(model, prompts)
        self.slots: dict[Job, Slot] = {}
        self.tokens_computed = 0
        self.step_seconds = 0.0  # of the latest, without the wait for its turn
        self._main = main  # only its state goes to disk
        self._settled: set[Job] = set()  # they have read their prompts, and borrow no more
        self._recalling: set[Job] = set()  # the prompt cache may have more for them
        self._parked: dict[Job, State | None] = {}  # while another model has the memory
        self._quarantine = Quarantine()
        self._turns = AdapterTurns()
        self.encoding: Job | None = None  # the next part of its prompt waits for the image encoder

    def release(self, job: Job, *, keep: bool = True) -> None:
        self.encoding = None if job is self.encoding else self.encoding
        self._parked.pop(job, None)
        self._settled.discard(job)
        self._recalling.discard(job)
        self._quarantine.dismiss(job)
        if slot := self.slots.pop(job, None):
            if job.finished:
                committed = common_prefix(slot.tokens, job.sequence.tokens)
                slot.owner = slot.owner.finished(committed, job.plain_answer)
            self.cache.release(slot, keep=keep)

    def export(self, job: Job) -> State | None:
        slot = self.slots.get(job)
        return self.cache.export(slot) if slot else self._parked.get(job)

    def vacate(self) -> None:
        """Empties the model. Copies of up to a context's state wait for the jobs' next steps."""
        for job, slot in list(self.slots.items()):
            parked = sum(len(state.tokens) for state in self._parked.values() if state)
            fits = parked + len(slot.tokens) <= self.model.capacity.context
            state = self.export(job) if fits else None
            self.release(job)
            self._parked[job] = state
        self.cache.clear()

    def claimants(self, jobs: list[Job]) -> list[Job]:
        """One who is busy with another model keeps its place here, or newcomers would oust it."""
        return [job for job in jobs if job.need.model is self.model or job in self.slots]

    def admit(self, jobs: list[Job]) -> list[Job]:
        """Those of `jobs`, which are in order of precedence, that may hold cells."""
        capacity = self.model.capacity
        jobs = jobs[: capacity.slots]
        count = self._count_admitted(jobs, {})
        if count < len(jobs) and not capacity.window:  # worth a closer look
            kept = {job: cells for job in jobs if (cells := self._cells_kept(job))}
            shared = self.cache.shared_cells((self.slots[job], kept[job]) for job in kept)
            count = self._count_admitted(jobs, dict(zip(kept, shared, strict=True)))
        return jobs[:count]

    def plan(self, jobs: list[Job]) -> dict[Job, Span]:
        """The next step for admitted jobs. No other job may hold cells that they need.

        It is empty if they all wait for the prompt cache or the image encoder.
        """
        jobs = self._after_their_drafts(self._quarantine.isolate(jobs))
        for job in jobs:
            self._align(job)
        self._recall([job for job in jobs if job in self._recalling])
        jobs = self._turns.choose([job for job in jobs if job not in self._recalling])
        while True:
            going = self._without_twins(jobs)
            waiting = [job for job in going if self._is_at_image(job) and not self._tile(job)]
            if self.encoding not in waiting:
                self.encoding = next(iter(waiting), None)
            grants = self._allot([job for job in going if job not in waiting])
            granted = [job for job, count in grants.items() if count]
            if not any(map(self._borrow, granted + waiting)):
                return {job: self._span(job, grants[job]) for job in granted}

    def encode(self, job: Job, *, after_step: bool) -> None:
        """Gives the image encoder as much time as the step had, so that the others go on."""
        tiles, start = job.need.tiles, whole(job.need.tokens, len(self.slots[job].tokens))
        assert tiles
        milliseconds = self.step_seconds * 1000 if after_step else SHARED_STEP_MS
        with compute_lock.held(self.model.rest):
            self.model.rest()
            started_ns = perf_counter_ns()
            done = tiles.encode(start, max(milliseconds, _LEAST_ENCODING_MS) / 1000)
            self.lead_ns += perf_counter_ns() - started_ns
        job.encoded(start + int(done))

    def forward(self, plan: dict[Job, Span]) -> dict[Job, Logits]:
        """A job that is left out of the result has lost its cells, and will compute them again."""
        try:
            self.cache.extend([(self.slots[job], span) for job, span in plan.items()])
            with compute_lock.held(self.model.rest):
                started_ns = perf_counter_ns()
                logits = self.model.forward(list(plan.values()))
                elapsed_ns = perf_counter_ns() - started_ns
        except BaseException:
            for job in plan:
                self.cache.forget(self.slots[job])
            raise
        self._settled.update(job for job, span in plan.items() if span.rows)
        lengths = [len(span.tokens) for span in plan.values()]
        self.tokens_computed += sum(lengths)
        self.step_seconds = elapsed_ns / 1e9
        self.lead_ns += elapsed_ns
        has_guesses = any(span.rows > 1 for span in plan.values())
        self._pace.record(lengths, self.step_seconds, has_guesses=has_guesses)
        return self._screened(plan, dict(zip(plan, logits, strict=True)))

    def _screened(self, plan: dict[Job, Span], results: dict[Job, Logits]) -> dict[Job, Logits]:
        if not (broken := [job for job in plan if not all(map(is_sound, results[job]))]):
            self._quarantine.passed(plan)
            return results
        results = {job: logits.copy() for job, logits in results.items()}  # a wipe may free them
        holders = list(self.slots)
        self.cache.discard_idle()
        for job in holders:
            self.cache.release(self.slots.pop(job), keep=False)
        self._settled.clear()
        self._recalling.clear()
        self.encoding = None
        again = self._quarantine.failed(plan, broken, holders)
        return {job: logits for job, logits in results.items() if job not in again}

    def _count_admitted(self, jobs: list[Job], shared: dict[Job, int]) -> int:
        capacity = self.model.capacity
        demands = [
            scheduler.Demand(self._length(job) - shared.get(job, 0), job in self.slots)
            for job in jobs
        ]
        return scheduler.admit(demands, capacity.cells, capacity.slots)

    def _cells_kept(self, job: Job) -> int:
        """How many it is sure to have after this step. One who may yet borrow a neighbour's, or go
        back to a checkpoint, may not go on sharing any."""
        if not (slot := self.slots.get(job)):
            return 0
        need = job.need
        if need.model is not self.model:
            return len(slot.tokens)
        if slot.owner.adapter != _adapter(job):
            return 0
        kept = min(common_prefix(slot.tokens, need.tokens), len(need.tokens) - need.rows)
        stays = job in self._settled or kept == len(need.tokens) - need.rows
        rewinds = kept == len(slot.tokens) or not self.model.capacity.checkpoint_bytes
        return kept if stays and rewinds else 0

    def _length(self, job: Job) -> int:
        held = len(self.slots[job].tokens) if job in self.slots else 0
        return max(held, len(job.need.tokens) if job.need.model is self.model else 0)

    def _missing(self, job: Job) -> int:
        return len(job.need.tokens) - len(self.slots[job].tokens)

    def _is_at_image(self, job: Job) -> bool:
        return job.need.tokens[len(self.slots[job].tokens)] < 0

    def _tile(self, job: Job) -> Tile | None:
        tiles, have = job.need.tiles, len(self.slots[job].tokens)
        return tiles.at(whole(job.need.tokens, have)) if tiles and self._is_at_image(job) else None

    def _after_their_drafts(self, jobs: list[Job]) -> list[Job]:
        """Without those that revise a prompt which is still being read ahead: they get its slot."""
        drafts = [job for job in jobs if job.owner.is_draft and job in self.slots]
        going = []
        for job in jobs:
            wanted = job.need.tokens
            alike = (one for one in drafts if one.need.adapter == job.need.adapter)
            revised = (one.owner.revised_by(job.owner, one.need.tokens, wanted) for one in alike)
            if job in self.slots or not any(revised):
                going.append(job)
                drafts += [job] * (job.owner.is_draft and job not in self.slots)
        return going

    def _align(self, job: Job) -> None:
        if job in self.slots and self.slots[job].owner.adapter != _adapter(job):
            self.release(job)  # a team's writer has changed, and each has a slot of its own
        need, is_new = job.need, job not in self.slots
        if is_new:
            state = self._parked.pop(job, None)
            if self._main:
                state, job.state = state or job.state, None
            owner = replace(_owner(job), adapter=_adapter(job))
            self.slots[job] = self.cache.acquire(need.tokens, owner, state)
        cached = self.cache.align(self.slots[job], need.tokens, need.rows, need.tentative)
        if is_new and not self._borrow(job):
            job.found_cached(cached)
        if is_new and self.cache.prompts:
            self._recalling.add(job)

    def _recall(self, jobs: list[Job]) -> None:
        """For about as long as a step takes, so that the others go on meanwhile."""
        deadline_ns = perf_counter_ns() + SHARED_STEP_MS * 10**6

        def is_late() -> bool:
            return perf_counter_ns() > deadline_ns

        if jobs and self.cache.prompts:
            self.cache.prompts.refresh()
        for job in jobs:
            need, slot = job.need, self.slots[job]
            self._borrow(job)
            before = len(slot.tokens)
            if self._missing(job) == need.rows or self.cache.recall(
                slot, need.tokens, need.rows, is_late
            ):
                self._recalling.remove(job)
            if len(slot.tokens) != before:
                job.found_cached(len(slot.tokens))
            if is_late():
                return

    def _borrow(self, job: Job) -> bool:
        """Tried before each part of a prompt, since a neighbour may have computed it meanwhile."""
        need, slot = job.need, self.slots[job]
        reading = job not in self._settled and self._missing(job) > need.rows
        if reading and self.cache.borrow(slot, need.tokens, need.rows):
            job.found_cached(len(slot.tokens))
            return True
        return False

    def _without_twins(self, jobs: list[Job]) -> list[Job]:
        """Of those who are about to compute the same tokens, one does, and the others borrow."""
        going: list[Job] = []
        for job in jobs:
            can_borrow = self._missing(job) >= _TWIN_TOKENS + job.need.rows
            if not (can_borrow and any(self._will_lend(other, job) for other in going)):
                going.append(job)
        return going

    def _will_lend(self, lender: Job, job: Job) -> bool:
        """Whether `lender` has yet to compute enough tokens that `job` may then borrow."""
        theirs, ours = self.slots[lender], self.slots[job]
        coming, wanted, have = lender.need.tokens, job.need.tokens, len(ours.tokens)
        upcoming = slice(have, have + _TWIN_TOKENS)
        if coming[upcoming] != wanted[upcoming] or theirs.reusable(ours.owner, wanted) > have:
            return False
        return theirs.owner.reusable(ours.owner, coming, wanted) >= upcoming.stop

    def _allot(self, jobs: list[Job]) -> dict[Job, int]:
        capacity = self.model.capacity
        work = [scheduler.Work(self._missing(job), job.need.rows) for job in jobs]
        streaming = sum(rows for missing, rows in work if missing == rows)
        budget_ms = SHARED_STEP_MS if streaming else STEP_MS
        limit = scheduler.step_tokens(
            self._pace.reading_ns, budget_ms, streaming, capacity.step_tokens
        )
        if capacity.paged and not streaming:
            limit = capacity.step_tokens
        return dict(zip(jobs, scheduler.allot(work, limit, capacity.step_rows), strict=True))

    def _span(self, job: Job, count: int) -> Span:
        need, slot = job.need, self.slots[job]
        start = len(slot.tokens)
        end, stop = start + count, self.cache.next_stop(slot)
        if stop and stop <= len(need.tokens) - need.rows:
            end = min(end, stop)
        if tile := self._tile(job):
            first = whole(need.tokens, start)
            end = min(end if tile.causal else len(need.tokens), first + len(tile.vectors))
            return Span(
                slot.id, start, need.tokens[start:end], 0, need.adapter, tile, start - first
            )
        if need.tiles:
            end = next((n for n in range(start, end) if need.tokens[n] < 0), end)
        rows = need.rows if end == len(need.tokens) else 0
        span = partial(Span, head=need.head, shortlist=need.shortlist)
        return span(slot.id, start, need.tokens[start:end], rows, need.adapter)


def _adapter(job: Job) -> str:
    return job.need.adapter.sha256 if job.need.adapter else ""


def _owner(job: Job) -> Owner:
    """Of the tokens that the job needs now, which may follow another prompt than the main one."""
    sequence, tokens = job.sequence, tuple(job.need.tokens)
    if tokens[: len(sequence.prompt)] == sequence.prompt:
        return job.owner
    prompts = (prompt for prompt in sequence.prompts.values() if tokens[: len(prompt)] == prompt)
    return job.owner.in_other_tokens(len(next(prompts, ())))
