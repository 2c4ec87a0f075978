"""A model in memory, wired to its engine."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Self

from tenuto import __version__
from tenuto.backend.kernels import PINNED_VERSION
from tenuto.backend.llama import LlamaModel
from tenuto.backend.weights import Weights
from tenuto.decoding.decoder import Decoder
from tenuto.decoding.plain import PlainDecoder
from tenuto.engine.engine import Engine
from tenuto.engine.thread import EngineThread
from tenuto.errors import ModelFileError
from tenuto.events import Report, ignore
from tenuto.hardware.planner import has_long_rope
from tenuto.header import Header, read_header
from tenuto.loading import LoadPlan, plan_load, plan_pool
from tenuto.options import Limits, LoadOptions
from tenuto.planning.lookout import Lookout
from tenuto.planning.watch import expect, placed
from tenuto.saving.origin import Origin, WeightsDigest
from tenuto.store import ModelEntry

ARITHMETIC = 1  # raise it with any change to the kernels that changes a result


class _SharedWeights:
    """Freed when the last pool over them has been."""

    def __init__(self, weights: Weights) -> None:
        self.digest = WeightsDigest(weights.header.paths)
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
    """It is closed by `close`, or when nothing refers to it any more."""

    def __init__(
        self,
        entry: ModelEntry,
        options: LoadOptions,
        limits: Limits,
        report: Report = ignore,
        former: "Host | None" = None,
    ) -> None:
        """`former` is closed, and hands its weights over to a pool with the new `options`."""
        self.entry = entry
        self.header: Header = former.header if former else read_header(entry.path)
        self.plan: LoadPlan = (
            plan_pool(self.header, former.plan, options, report, limits.parallel)
            if former
            else plan_load(self.header, options, report, limits.parallel)
        )
        self._options = replace(options, context=self.plan.capacity.context)
        self._reopening = threading.Lock()
        self._successor: Callable[[], Self | None] = lambda: None
        expectation = expect(self.header, self.plan, options, report)
        with placed(expectation) as threads:
            self.plan = replace(self.plan, threads=threads)
            self._shared: _SharedWeights = (
                former._shared
                if former
                else _SharedWeights(Weights(self.header, self.plan.placement, report))
            )
            thread = self._start(former, limits, Lookout(expectation))
        self.borrow = thread.borrow
        self.close: Callable[[], object] = weakref.finalize(self, thread.end)

    def _start(self, former: "Host | None", limits: Limits, lookout: Lookout) -> EngineThread:
        plan = self.plan
        with ExitStack() as owned:
            weights = owned.enter_context(self._shared)
            if former:
                former.close()
            model = LlamaModel(weights, plan.capacity, plan.threads, self._options.cache_type)
            owned.callback(model.close)
            self.vocabulary = vocabulary = weights.vocabulary  # use it inside `borrow()`
            self.decoder: Decoder = PlainDecoder(self.entry.name, model, vocabulary, plan.exact)
            self.engine = Engine([model], limits, lookout)
            return EngineThread(self.engine, owned.pop_all())

    @property
    def is_dead(self) -> bool:
        """It has been closed, or has lost a worker."""
        return self.engine.closed or bool(self._shared.weights.failure)

    def serves(self, context: int) -> bool:
        """Whether its pool can hold a conversation of that length, and computes it rightly."""
        capacity, long_rope = self.plan.capacity, partial(has_long_rope, self.header)
        return context <= capacity.cells and long_rope(context) == long_rope(capacity.context)

    def origin(self) -> Origin:
        """Reads all the weights, the first time that it is asked about a file."""
        context, placement = self.plan.capacity.context, self.plan.placement
        build = (
            f"tenuto {__version__}, arithmetic {ARITHMETIC}, llama-cpp-python {PINNED_VERSION}, "
            f"{placement.build}{', long rope' * has_long_rope(self.header, context)}"
        )
        return Origin(
            self.entry.name,
            str(self.entry.path),
            self._shared.digest(),
            context,
            self._options.kernels,
            self._options.cache_type,
            build,
        )

    def reopened(self) -> Self:
        """One new copy serves all the generations that have outlived this one."""
        with self._reopening:
            if (host := self._successor()) is None:
                host = type(self)(self.entry, self._options, self.engine.limits)
                host.check_made(self.origin())
                self._successor = weakref.ref(host)
            return host

    def check_made(self, origin: Origin) -> None:
        if origin.sha256 != self._shared.digest():
            raise ModelFileError(
                f"This generation was made with other weights ({origin.name}, SHA-256 "
                f"{origin.sha256:.12}) than those in {self.entry.path}. Restore it with that model."
            )
