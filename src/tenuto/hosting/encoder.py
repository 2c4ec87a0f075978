"""What embedding models and rerankers have in common: each reads whole texts, and writes none."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from tenuto.backend import kernels, library
from tenuto.backend.embedding import MAX_TEXTS, EmbeddingModel, StepSize, Vectors, try_in_child
from tenuto.backend.embedding_tokens import EmbeddingTokenizer, parts
from tenuto.backend.weights import Weights
from tenuto.backend.weights_files import WeightsFiles
from tenuto.core import compute_lock
from tenuto.core.errors import EngineError, ModelFileError, SettingsError, UnsupportedModelError
from tenuto.core.events import Notice, Report, ignore
from tenuto.core.forks import OwningProcess
from tenuto.core.options import Kernels, LoadOptions
from tenuto.formats.header import Header, read_header
from tenuto.hardware.cpu import default_threads
from tenuto.memory.placement import Placement
from tenuto.memory.sizes import largest
from tenuto.store import ModelEntry

DEFAULT_CONTEXT = 2048  # most models read a text in one step, whose time grows with its square
_MIN_CONTEXT = 8


class Window(NamedTuple):
    """As much of a text as the model reads at once."""

    text: int  # its place in the input
    tokens: list[int]  # with the opening and the closing ones
    weight: int = 1  # in its text's mean
    second: int = 0  # of a pair: where its second text starts


def memory_needed(entry: ModelEntry, header: Header) -> int:
    """An estimate, in bytes: the weights, one step's activations and mask, and the KV cells."""
    shape = StepSize.of(header, _context(entry, header))
    width, inner = (largest(header, f"{name}_length") for name in ("embedding", "feed_forward"))
    step_bytes = shape.batch_tokens * (4 * (8 * width + 3 * inner) + 6 * shape.cells)
    cell_bytes = 4 * width * largest(header, "block_count") if shape.divisible else 0
    return header.size_bytes + step_bytes + cell_bytes * shape.cells


class TextEncoder:
    """Threads may share one, and then take turns."""

    def __init__(
        self,
        entry: ModelEntry,
        threads: int | None = None,
        report: Report = ignore,
        kernels: Kernels = "auto",
    ) -> None:
        threads = LoadOptions(threads=threads, kernels=kernels).threads or default_threads()
        self.header = header = read_header(entry.path)
        self.check(header, entry.name)
        self.name, self.context = entry.name, _context(entry, header)
        self.memory_bytes = memory_needed(entry, header)
        self._shape = StepSize.of(header, self.context)
        self._door, self._lock, self._closed = threading.Lock(), threading.Lock(), False
        self._owner = OwningProcess()
        placement, self.exact = _try_out(header, self.context, kernels, report)
        self.kernels = placement.instruction_set or "stock"
        with ExitStack() as resources:
            self.files = WeightsFiles(header.paths)
            self._weights = weights = Weights(header, placement, report)
            resources.callback(weights.close)
            self._tokenizer = EmbeddingTokenizer(weights)
            self._model = EmbeddingModel(weights, self._shape, threads)
            resources.callback(self._model.close)
            self.files.check_in_place()
            self._resources = resources.pop_all()

    @staticmethod
    def check(header: Header, name: str) -> None:
        """Raises if the model is of another kind."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_dead(self) -> bool:
        """It computes from a file that was overwritten."""
        return bool(self._weights.failure)

    def close(self) -> None:
        """Calls that are under way in other threads raise `EngineError`."""
        self._closed = True
        if self._owner.is_here:
            with self._lock:
                self._resources.close()

    def _outputs(
        self,
        each: Iterable[Iterator[Window]],
        truncate: bool | None,
        cancel: threading.Event | None,
    ) -> tuple[Iterator[tuple[Window, Vectors]], int]:
        """For all windows of each text, or with `truncate` its first; and how many that cuts."""
        if truncate is None:
            return self._computed(chain.from_iterable(each), cancel), 0
        firsts, truncated = self._firsts(each, truncate)
        return self._computed(firsts, cancel), truncated

    def _computed(
        self, windows: Iterable[Window], cancel: threading.Event | None
    ) -> Iterator[tuple[Window, Vectors]]:
        try:
            for group in _groups(windows, self._shape.step_tokens):
                yield from zip(group, self._compute(group, cancel), strict=True)
        finally:
            library.release_threads()

    def _firsts(self, each: Iterable[Iterator[Window]], cut: bool) -> tuple[list[Window], int]:
        firsts, truncated = [], 0
        for windows in each:
            firsts.append(next(windows))
            truncated += (more := next(windows, None)) is not None
            if more and not cut:
                raise SettingsError(
                    f"The input length exceeds the context length: text {more.text} has over "
                    f"{self.context} tokens. Split it, or leave truncate unset to read all of it."
                )
        return firsts, truncated

    def _tokens(self, text: str, cancel: threading.Event | None) -> Iterator[int]:
        for number, part in enumerate(parts(text)):
            with self._held(cancel):
                tokens = self._tokenizer.encode(part, continues=number > 0)
            yield from tokens

    def _compute(self, group: list[Window], cancel: threading.Event | None) -> Vectors:
        def pause() -> None:
            with compute_lock.released(library.release_threads):
                self._check_wanted(cancel)

        size, seconds = self._shape.batch_tokens, [window.second for window in group]
        with self._held(cancel):
            for start in range(0, len(group[0].tokens), size):
                self._check_wanted(cancel)
                texts = [window.tokens[start : start + size] for window in group]
                with compute_lock.held(library.release_threads):
                    vectors = self._model.step(texts, start, pause, seconds)
            self._weights.check()
        if not np.isfinite(vectors).all():
            raise ModelFileError(f"{self.name} computes NaN for this input. Use another build.")
        return vectors

    @contextmanager
    def _held(self, cancel: threading.Event | None) -> Iterator[None]:
        # Whoever waits holds the door, so that a long call cannot take the lock again and again.
        with ExitStack() as held:
            with self._door:
                held.enter_context(self._lock)
            self._check_wanted(cancel)
            yield

    def _check_wanted(self, cancel: threading.Event | None) -> None:
        if self._closed:
            raise EngineError(f"{self.name} is closed. Load it again.")
        if cancel and cancel.is_set():
            raise EngineError("The call was cancelled.")
        self._weights.check()


def _try_out(
    header: Header, context: int, wanted: Kernels, report: Report
) -> tuple[Placement, bool]:
    """How it can run, and whether its results then depend on no batch."""
    problem = None if wanted == "stock" else kernels.attach()
    if wanted != "stock" and not problem:
        ours = Placement(kernels.instruction_set())
        try:
            if (exact := try_in_child(header, context, ours, report)) or wanted == "auto":
                return ours, exact
            problem = "some of this model's operations need llama.cpp's"
        except (ModelFileError, UnsupportedModelError) as error:
            problem = str(error).removesuffix(".")
    try_in_child(header, context, Placement(), report)
    if wanted == "exact":
        raise UnsupportedModelError(
            f"Tenuto's kernels cannot be used: {problem}. Leave kernels out."
        )
    if problem:
        report(Notice(f"Using llama.cpp's slower kernels, since Tenuto's cannot be: {problem}."))
    return Placement(), False


def _groups(windows: Iterable[Window], step_tokens: int) -> Iterator[list[Window]]:
    """Neighbours that fit in one step. A longer one is a group by itself."""
    group: list[Window] = []
    for window in windows:
        tokens = sum(len(one.tokens) for one in (*group, window))
        if group and (len(group) == MAX_TEXTS or tokens > step_tokens):
            yield group
            group = []
        group.append(window)
    if group:
        yield group


def _context(entry: ModelEntry, header: Header) -> int:
    """Never more than the model's own: past its table of positions, libllama ends the process."""
    own = largest(header, "context_length")
    if own < _MIN_CONTEXT:
        raise ModelFileError(f"{entry.name} states no usable context length. Use another build.")
    return min(own, max(entry.context or DEFAULT_CONTEXT, _MIN_CONTEXT))
