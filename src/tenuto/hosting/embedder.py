"""Texts as vectors."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tenuto.backend import library
from tenuto.backend.embedding import (
    MAX_TEXTS,
    EmbeddingModel,
    StepSize,
    Vectors,
    pooling,
    try_in_child,
)
from tenuto.backend.embedding_tokens import EmbeddingTokenizer, parts
from tenuto.backend.unsupported import check_is_model
from tenuto.backend.weights import Weights
from tenuto.backend.weights_files import WeightsFiles
from tenuto.core import checks, compute_lock
from tenuto.core.errors import EngineError, ModelFileError, SettingsError, UnsupportedModelError
from tenuto.core.events import Report, ignore
from tenuto.core.forks import OwningProcess
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header, read_header
from tenuto.hardware.cpu import default_threads
from tenuto.memory.placement import Placement
from tenuto.memory.sizes import largest
from tenuto.store import ModelEntry

Texts: TypeAlias = str | Sequence[str | Sequence[int]]

DEFAULT_CONTEXT = 2048  # most models read a text in one step, whose time grows with its square
_MIN_CONTEXT = 8


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: Vectors  # a row of length 1 for each text
    tokens: int  # that were read
    truncated: int  # texts that were cut to the context


class _Window(NamedTuple):
    """As much of a text as the model reads at once."""

    text: int  # its place in the input
    tokens: list[int]  # with the opening and the closing ones
    weight: int  # the others, or 1 if there are none


def embeds(header: Header) -> bool:
    return pooling(header) is not None


def check_embeds(header: Header, name: str) -> None:
    check_is_model(header, name)
    if not embeds(header):
        raise UnsupportedModelError(
            f"{name} is not an embedding model. "
            "Use one such as sentence-transformers/all-MiniLM-L6-v2."
        )


def memory_needed(entry: ModelEntry, header: Header) -> int:
    """An estimate, in bytes: the weights, one step's activations and mask, and the KV cells."""
    shape = StepSize.of(header, _context(entry, header))
    width, inner = (largest(header, f"{name}_length") for name in ("embedding", "feed_forward"))
    step_bytes = shape.batch_tokens * (4 * (8 * width + 3 * inner) + 6 * shape.context)
    cell_bytes = 4 * width * largest(header, "block_count") if shape.divisible else 0
    return header.size_bytes + step_bytes + cell_bytes * shape.context


class Embedder:
    """A loaded embedding model. Threads may share it, and then take turns."""

    def __init__(
        self, entry: ModelEntry, threads: int | None = None, report: Report = ignore
    ) -> None:
        threads = LoadOptions(threads=threads).threads or default_threads()
        self.header = header = read_header(entry.path)
        check_embeds(header, entry.name)
        self.name, self.context = entry.name, _context(entry, header)
        self.memory_bytes = memory_needed(entry, header)
        self._shape = StepSize.of(header, self.context)
        self._door, self._lock, self._closed = threading.Lock(), threading.Lock(), False
        self._owner = OwningProcess()
        try_in_child(header, self.context, report)
        with ExitStack() as resources:
            self.files = WeightsFiles(header.paths)
            self._weights = weights = Weights(header, Placement(), report)
            resources.callback(weights.close)
            self.files.check_in_place()
            self._tokenizer = EmbeddingTokenizer(weights)
            self._model = EmbeddingModel(weights, self._shape, threads)
            resources.callback(self._model.close)
            self._resources = resources.pop_all()
        self.dimensions = self._model.dimensions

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

    def embed(
        self,
        texts: Texts,
        *,
        truncate: bool | None = None,
        dimensions: int | None = None,
        cancel: threading.Event | None = None,
    ) -> Embeddings:
        """A text may be given as this model's token ids, its opening and closing ones included.

        One that exceeds the context is read in windows, and gets their mean, weighted by length.
        `truncate=True` cuts it at its end instead, and False refuses it. `dimensions` keeps the
        first so many of each vector. Setting `cancel` ends the call with `EngineError`.
        """
        self._owner.check()
        if truncate is not None:
            checks.flag("truncate", truncate)
        width = self.dimensions if dimensions is None else dimensions
        width = checks.integer("dimensions", width, 1, self.dimensions)
        if isinstance(texts, bytes) or not isinstance(texts, Sequence):
            raise checks.invalid("The input", texts, "a text or a list of texts")
        texts = [texts] if isinstance(texts, str) else texts
        bodies = [text if isinstance(text, str) else self._unframed(text) for text in texts]
        each = (self._windows(index, body, cancel) for index, body in enumerate(bodies))
        windows, truncated = (
            (chain.from_iterable(each), 0) if truncate is None else self._firsts(each, truncate)
        )
        sums, tokens = np.zeros((len(texts), self.dimensions)), 0
        try:
            for group in _groups(windows, self._shape.step_tokens):
                for window, vector in zip(group, self._compute(group, cancel), strict=True):
                    sums[window.text] += window.weight * vector
                    tokens += len(window.tokens)
        finally:
            library.release_threads()
        return Embeddings(_unit(sums[:, :width]), tokens, truncated)

    def _firsts(self, each: Iterable[Iterator[_Window]], cut: bool) -> tuple[list[_Window], int]:
        """The first window of each text, and how many texts have more."""
        firsts, truncated = [], 0
        for windows in each:
            firsts.append(next(windows))
            truncated += (more := next(windows, None)) is not None
            if more and not cut:
                raise SettingsError(
                    f"The input length exceeds the context length: text {more.text} has over "
                    f"{self.context} tokens. Split it, or leave truncate unset to embed all of it."
                )
        return firsts, truncated

    def _windows(
        self, index: int, text: str | list[int], cancel: threading.Event | None
    ) -> Iterator[_Window]:
        """At least one. The text is tokenized only as far as they are asked for."""
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        room = self.context - len(opening) - len(closing)
        tokens = self._tokens(text, cancel) if isinstance(text, str) else iter(text)
        body = list(islice(tokens, room))
        framed = [*opening, *body, *closing] or list(self._tokens(" ", cancel))[:1]
        yield _Window(index, framed, len(body) or 1)
        while body := list(islice(tokens, room)):
            yield _Window(index, [*opening, *body, *closing], len(body))

    def _tokens(self, text: str, cancel: threading.Event | None) -> Iterator[int]:
        for number, part in enumerate(parts(text)):
            with self._held(cancel):
                tokens = self._tokenizer.encode(part, continues=number > 0)
            yield from tokens

    def _unframed(self, ids: object) -> list[int]:
        """The frame is asked for, and not added, as it is what tells ours from another's ids."""
        if not isinstance(ids, list | tuple) or not all(type(token) is int for token in ids):
            raise checks.invalid("Each input", ids, "a text or a list of token ids")
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        body = list(ids[len(opening) : len(ids) - len(closing)])
        known = all(0 <= token < self._tokenizer.size for token in ids)
        if not ids or not known or [*opening, *body, *closing] != list(ids):
            raise SettingsError(
                f"These are not token ids of {self.name}, which lie below {self._tokenizer.size}, "
                f"start with {opening} and end with {closing}. Send text instead; in LangChain's "
                "OpenAIEmbeddings, set check_embedding_ctx_length=False."
            )
        return body

    def _compute(self, group: list[_Window], cancel: threading.Event | None) -> Vectors:
        def pause() -> None:
            with compute_lock.released(library.release_threads):
                self._check_wanted(cancel)

        size = self._shape.batch_tokens
        with self._held(cancel):
            for start in range(0, len(group[0].tokens), size):
                self._check_wanted(cancel)
                texts = [window.tokens[start : start + size] for window in group]
                with compute_lock.held(library.release_threads):
                    vectors = self._model.step(texts, start, pause)
            self._weights.check()
        if not np.isfinite(vectors).all():
            raise ModelFileError(f"{self.name} computes NaN for this input. Use another build.")
        return _unit(vectors)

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
            raise EngineError("The embedding was cancelled.")
        self._weights.check()


def _groups(windows: Iterable[_Window], step_tokens: int) -> Iterator[list[_Window]]:
    """Neighbours that fit in one step. A longer one is a group by itself."""
    group: list[_Window] = []
    for window in windows:
        tokens = sum(len(one.tokens) for one in (*group, window))
        if group and (len(group) == MAX_TEXTS or tokens > step_tokens):
            yield group
            group = []
        group.append(window)
    if group:
        yield group


def _unit(vectors: NDArray[np.floating]) -> Vectors:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)


def _context(entry: ModelEntry, header: Header) -> int:
    """Never more than the model's own: past its table of positions, libllama ends the process."""
    own = largest(header, "context_length")
    if own < _MIN_CONTEXT:
        raise ModelFileError(f"{entry.name} states no usable context length. Use another build.")
    return min(own, max(entry.context or DEFAULT_CONTEXT, _MIN_CONTEXT))
