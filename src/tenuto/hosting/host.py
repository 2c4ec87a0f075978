"""A model in memory, with its partners, wired to one engine."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Self

from tenuto import __version__
from tenuto.backend.kernels import PINNED_VERSION
from tenuto.backend.weights import Weights
from tenuto.backend.weights_files import WeightsFiles
from tenuto.core.errors import MemoryLimitError
from tenuto.core.events import Report, ignore
from tenuto.core.options import Limits, LoadOptions
from tenuto.core.team import Specialist
from tenuto.decoding.topics import Topics
from tenuto.engine.engine import Engine
from tenuto.engine.saving.origin import Origin
from tenuto.engine.thread import EngineThread
from tenuto.formats.header import Header, read_header
from tenuto.hosting import seating
from tenuto.hosting.embedder import Embedder
from tenuto.hosting.lineup import Lineup, line_up
from tenuto.hosting.loading import LoadPlan, plan_load, plan_pool
from tenuto.hosting.partners import FileKey, Partners, StoredModel
from tenuto.hosting.performance.monitor import SpeedMonitor
from tenuto.hosting.performance.watch import expect, placed
from tenuto.hosting.running import RunningModel, load_weights
from tenuto.hosting.seating import Seat
from tenuto.memory.planner import has_long_rope
from tenuto.store import ModelEntry

ARITHMETIC = 2  # raise it with any change to the kernels that changes a result: a test says when
_KEPT_TOPICS = 8


class _SharedWeights:
    """Freed when the last pool over them has been."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> Weights:
        with self._lock:
            self._users += 1
        return self.weights

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.weights.close()


class Host:
    """It is closed by `close`, or when nothing refers to it any more.

    Use its members and their vocabularies inside `borrow()`.
    """

    _members: dict[FileKey, RunningModel]  # replaced and never changed, since any thread may look

    def __init__(
        self,
        entry: ModelEntry,
        options: LoadOptions,
        limits: Limits,
        report: Report = ignore,
        former: "Host | None" = None,
        partners: Partners | None = None,
    ) -> None:
        """`former` is closed, and hands its weights over to a pool with the new `options`."""
        self.entry, self.partners = entry, partners or Partners()
        self.header: Header = former.header if former else read_header(entry.path)
        self._files: WeightsFiles = former._files if former else WeightsFiles(self.header.paths)
        alone = (
            plan_pool(self.header, former.plan, options, report, limits.parallel)
            if former
            else plan_load(self.header, options, report, limits.parallel)
        )
        main = Seat(StoredModel.of(entry), self.header, alone)
        lineup = line_up(main, self.partners, options, report, limits.parallel)
        self.plan: LoadPlan = lineup.seats[0].plan
        self.in_turn = lineup.in_turn
        self._options = replace(
            options, context=self.plan.capacity.context, kernels=self.plan.kernels
        )
        self._lock = threading.Lock()
        self._successor: Callable[[], Self | None] = lambda: None
        expectation = expect(self.header, self.plan, options, report)
        with placed(expectation) as threads, ExitStack() as on_failure:
            self.plan = replace(self.plan, threads=threads)
            self._owned = on_failure.enter_context(ExitStack())
            self._load(lineup, former, report)
            monitor = None if self.in_turn else SpeedMonitor(expectation)
            self.engine = Engine(limits, monitor, in_turn=self.in_turn)
            for member in self._members.values():
                self.engine.add(member.model, member.writer.pace)
            thread = EngineThread(self.engine, self._owned)
            on_failure.pop_all()
        self.borrow = thread.borrow
        self.close: Callable[[], object] = weakref.finalize(self, thread.end)

    @property
    def partner_models(self) -> list[RunningModel]:
        return [member for member in self._members.values() if member is not self.main]

    @property
    def memory_bytes(self) -> int:
        """Once its pools are full."""
        sizes = [member.seat.plan.memory_bytes for member in self._members.values()]
        return (max(sizes) if self.in_turn else sum(sizes)) + self.embedder_bytes

    @property
    def least_bytes(self) -> int:
        """The lowest memory limit under which all its models would keep their contexts."""
        seats, held_bytes = [member.seat for member in self._members.values()], self.memory_bytes
        if self.in_turn or any(seat.plan.split or seat.plan.placement.mapped for seat in seats):
            return held_bytes
        sizes = (seat.least_bytes(seat.plan.capacity.context, held_bytes) for seat in seats)
        return min(held_bytes, sum(sizes) + self.embedder_bytes)

    @property
    def embedder_bytes(self) -> int:
        return self._embedder.memory_bytes if self._embedder else 0

    @property
    def is_dead(self) -> bool:
        """It has been closed, has lost a worker, or computes from a file that was overwritten."""
        failed = any(weights.failure for weights in self._resident)
        return self.engine.closed or failed or bool(self._embedder and self._embedder.is_dead)

    def serves(self, context: int) -> bool:
        """Whether all its writers can go on with a conversation of that length."""
        writers = [self._members[part.key] for part in self.partners.writers]
        return self.main.holds(context) and all(
            member.holds(seating.own_context(member.seat.header, context)) for member in writers
        )

    def has(self, partners: Partners) -> bool:
        """A drafter for which there was no room counts, or it would be tried again and again."""
        return not self._missing(partners) and bool(self._embedder or not partners.embedder)

    def member(self, part: StoredModel) -> RunningModel | None:
        return self._members.get(part.key)

    def invite(self, partners: Partners) -> None:
        """Loads partners that were not named at the start, into the memory that is free now."""
        if self.has(partners):
            return
        with self._lock:
            if self._options.memory_limit:
                raise MemoryLimitError(
                    "The memory limit was divided when this model was loaded, and leaves nothing "
                    "for others. Name them to tenuto.load, as draft, cascade or specialists."
                )
            context, parallel = self.plan.capacity.context, self.engine.limits.parallel
            for part in self._missing(partners):
                seat = seating.partner(part, context, self._options, ignore, parallel)
                if part in partners.drafters:
                    seat.check_drafts_for(self.main.fingerprint)
                member = self._partner(seat, ignore)
                self.engine.call(partial(self.engine.add, member.model, member.writer.pace))
                self._members = self._members | {seat.part.key: member}
            self._load_embedder(partners, ignore)
            self.partners |= partners

    def origin(self, partners: Partners | None = None) -> Origin:
        """Of a generation with that `partners`. Reads all the weights, the first time."""
        self.engine.owner.check()
        context, placement = self.plan.capacity.context, self.plan.placement
        build = (
            f"tenuto {__version__}, arithmetic {ARITHMETIC}, llama-cpp-python {PINNED_VERSION}, "
            f"{placement.build}{', long rope' * has_long_rope(self.header, context)}"
        )
        return Origin(
            self.entry.name,
            str(self.entry.path),
            self._files.sha256(),
            context,
            self._options.kernels,
            self._options.cache_type,
            build,
            {name: files.sha256() for name, files in self._deciding_files(partners or Partners())},
        )

    @contextmanager
    def reopened(self) -> Iterator[Self]:
        """One new copy serves all the generations that have outlived this one. Its files may hold
        other weights by now, so it is only kept for them if the block accepts it."""
        with self._lock:
            if (host := self._successor()) is None or host.is_dead:
                limits, partners = self.engine.limits, self.partners.current()
                host = type(self)(self.entry, self._options, limits, partners=partners)
            yield host
            self._successor = weakref.ref(host)

    def _load(self, lineup: Lineup, former: "Host | None", report: Report) -> None:
        seat, cache_type = replace(lineup.seats[0], plan=self.plan), self._options.cache_type
        self._shared: _SharedWeights | None = (
            former._shared if former and not self.in_turn else None
        )
        weights = self._owned.enter_context(self._shared) if self._shared else None
        if former:
            former.close()
        if self.in_turn:
            self.main = RunningModel.in_turn(seat, self._files, cache_type, self._owned)
        else:
            if weights is None:
                self._shared = _SharedWeights(load_weights(seat, self._files, report))
                weights = self._owned.enter_context(self._shared)
            self.main = RunningModel.resident(seat, self._files, weights, cache_type, self._owned)
        self._resident = [weights] if weights else []
        self.vocabulary = self.main.vocabulary
        self._members = {seat.part.key: self.main}
        self._members |= {seat.part.key: self._partner(seat, report) for seat in lineup.seats[1:]}
        self._declined = {part.key for part in self.partners.drafters} - self._members.keys()
        self.auto_drafter = lineup.auto_drafter and self.member(lineup.auto_drafter)
        self._embedder: Embedder | None = None
        self._load_embedder(self.partners, report)

    def _partner(self, seat: Seat, report: Report) -> RunningModel:
        seat = replace(seat, plan=replace(seat.plan, threads=self.plan.threads))
        files, cache_type = WeightsFiles(seat.header.paths), self._options.cache_type
        if self.in_turn:
            return RunningModel.in_turn(seat, files, cache_type, self._owned)
        with ExitStack() as on_failure:
            weights = on_failure.enter_context(closing(load_weights(seat, files, report)))
            member = RunningModel.resident(seat, files, weights, cache_type, on_failure)
            self._owned.enter_context(on_failure.pop_all())
        self._resident.append(weights)
        return member

    def _load_embedder(self, partners: Partners, report: Report) -> None:
        if partners.embedder and not self._embedder:
            embedder = Embedder(partners.embedder.entry, self.plan.threads, report)
            self._embedder = self._owned.enter_context(embedder)
            self.topics = lru_cache(_KEPT_TOPICS)(partial(_topics, embedder))

    def _missing(self, partners: Partners) -> list[StoredModel]:
        settled = self._declined | self._members.keys()
        drafters = [
            part for part in partners.drafters if part.key not in settled and part.is_current
        ]
        return [*(part for part in partners.writers if not self.member(part)), *drafters]

    def _deciding_files(self, partners: Partners) -> Iterator[tuple[str, WeightsFiles]]:
        writers = {part.key for part in partners.writers}
        for reference, part in partners.named.items():
            if part.key in writers:
                yield reference, self._members[part.key].files
            elif part == partners.embedder and self._embedder:
                yield reference, self._embedder.files


def _topics(embedder: Embedder, specialists: tuple[Specialist, ...]) -> Topics:
    return Topics(specialists, lambda texts: embedder.embed(texts).vectors)
