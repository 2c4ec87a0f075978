"""A model in memory, wired to its engine."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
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
from tenuto.header import read_header
from tenuto.loading import plan_load
from tenuto.options import Limits, LoadOptions
from tenuto.saving.origin import Origin, WeightsDigest
from tenuto.store import ModelEntry

ARITHMETIC = 1  # raise it with any change to the kernels that changes a result


class Host:
    """It is closed by `close`, or when nothing refers to it any more."""

    def __init__(
        self, entry: ModelEntry, options: LoadOptions, limits: Limits, report: Report = ignore
    ) -> None:
        self.entry = entry
        self.header = header = read_header(entry.path)
        self.plan = plan = plan_load(header, options, report, limits.parallel)
        self._options = replace(options, context=plan.capacity.context)
        self._digest = WeightsDigest(header.paths)
        self._reopening = threading.Lock()
        self._successor: Callable[[], Self | None] = lambda: None
        with ExitStack() as owned:
            weights = owned.enter_context(closing(Weights(header, plan.placement, report)))
            model = LlamaModel(weights, plan.capacity, plan.threads, options.cache_type)
            owned.callback(model.close)
            self.vocabulary = vocabulary = weights.vocabulary  # use it inside `borrow()`
            self.decoder: Decoder = PlainDecoder(
                entry.name, model, vocabulary.piece, vocabulary.end_tokens, plan.exact
            )
            self.engine = Engine([model], limits)
            thread = EngineThread(self.engine, owned.pop_all())
        self.borrow = thread.borrow
        self.close = weakref.finalize(self, thread.end)

    def origin(self) -> Origin:
        """Reads all the weights, the first time that it is asked about a file."""
        context, placement = self.plan.capacity.context, self.plan.placement
        build = (
            f"tenuto {__version__}, arithmetic {ARITHMETIC}, llama-cpp-python {PINNED_VERSION}, "
            f"{placement.instruction_set or 'stock'}{', mapped' * placement.mapped}"
            f"{', long rope' * has_long_rope(self.header, context)}"
        )
        return Origin(
            self.entry.name,
            str(self.entry.path),
            self._digest(),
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
        if origin.sha256 != self._digest():
            raise ModelFileError(
                f"This generation was made with other weights ({origin.name}, SHA-256 "
                f"{origin.sha256:.12}) than those in {self.entry.path}. Restore it with that model."
            )
