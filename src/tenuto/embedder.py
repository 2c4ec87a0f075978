"""Texts as vectors."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np

from tenuto import checks
from tenuto.backend import library
from tenuto.backend.embedding import MAX_TEXTS, EmbeddingModel, Shape, Tokenizer, Vectors, pooling
from tenuto.backend.embedding_trial import try_in_child
from tenuto.backend.weights import Placement, Weights
from tenuto.backend.weights_files import WeightsFiles
from tenuto.display import Display
from tenuto.errors import EngineError, ModelFileError, SettingsError, UnsupportedModelError
from tenuto.events import Report, ignore
from tenuto.files import StrPath
from tenuto.forks import Owner
from tenuto.hardware.cpu import default_threads
from tenuto.header import Header, read_header
from tenuto.messages import valid_text
from tenuto.options import LoadOptions
from tenuto.store import ModelEntry, Store
from tenuto.turns import turn

Texts: TypeAlias = str | Sequence[str | Sequence[int]]

DEFAULT_CONTEXT = 2048  # most models read a text in one step, whose time grows with its square
_MIN_CONTEXT = 8
_TOKEN_CHARACTERS = 128  # more than a token has on average in any text, so the rest is never read


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: Vectors  # a row of length 1 for each text
    tokens: int  # that were read
    truncated: int  # texts that were cut to the context


def embeds(header: Header) -> bool:
    return pooling(header) is not None


def not_an_embedder(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} is not an embedding model. Use one such as sentence-transformers/all-MiniLM-L6-v2."
    )


def load_embedder(
    model: StrPath, *, threads: int | None = None, progress: bool | Report = True
) -> "Embedder":
    """Loads an embedding model by name, path or URL, and pulls it first if need be."""
    with ExitStack() as shown:
        report: Report = progress if callable(progress) else ignore
        if progress is True:
            report = shown.enter_context(Display())
        return Embedder(Store().resolve(model, report), threads, report)


def memory_needed(entry: ModelEntry, header: Header) -> int:
    """An estimate, in bytes: the weights, one step's activations and mask, and the KV cells."""
    shape = Shape.of(header, _context(entry, header))
    width, inner = (_size(header, f"{name}_length") for name in ("embedding", "feed_forward"))
    step_bytes = shape.batch_tokens * (4 * (8 * width + 3 * inner) + 6 * shape.context)
    cell_bytes = 4 * width * _size(header, "block_count") if shape.divisible else 0
    return header.size_bytes + step_bytes + cell_bytes * shape.context


class Embedder:
    """A loaded embedding model. Threads may share it, and then take turns."""

    def __init__(
        self, entry: ModelEntry, threads: int | None = None, report: Report = ignore
    ) -> None:
        threads = LoadOptions(threads=threads).threads or default_threads()
        self.header = header = read_header(entry.path)
        if not embeds(header):
            raise not_an_embedder(entry.name)
        self.name, self.context = entry.name, _context(entry, header)
        self.memory_bytes = memory_needed(entry, header)
        self._shape = Shape.of(header, self.context)
        self._door, self._lock, self._closed = threading.Lock(), threading.Lock(), False
        self._owner = Owner()
        try_in_child(header, self.context, report)
        with ExitStack() as resources:
            self.files = WeightsFiles(header.paths)
            self._weights = weights = Weights(header, Placement(), report)
            resources.callback(weights.close)
            self._tokenizer = Tokenizer(weights)
            self._model = EmbeddingModel(weights, self._shape, threads)
            resources.callback(self._model.close)
            self._resources = resources.pop_all()
        self.dimensions = self._model.dimensions

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        truncate: bool = True,
        dimensions: int | None = None,
        cancel: threading.Event | None = None,
    ) -> Embeddings:
        """A text may be given as this model's token ids, its opening and closing ones included.

        One that exceeds the context is cut at its end, or without `truncate` refused. `dimensions`
        keeps the first so many of each vector. Setting `cancel` ends the call with `EngineError`.
        """
        self._owner.check()
        checks.flag("truncate", truncate)
        width = self.dimensions if dimensions is None else dimensions
        width = checks.integer("dimensions", width, 1, self.dimensions)
        if isinstance(texts, bytes) or not isinstance(texts, Sequence):
            raise checks.invalid("The input", texts, "a text or a list of texts")
        sequences, truncated = [], 0
        for index, text in enumerate([texts] if isinstance(texts, str) else texts):
            with self._held(cancel):
                tokens, whole = self._tokens(text)
            if not (whole or truncate):
                raise SettingsError(
                    f"The input length exceeds the context length: text {index} has over "
                    f"{self.context} tokens. Split it, or allow truncate."
                )
            sequences.append(tokens)
            truncated += not whole
        vectors = self._unit(self._compute(sequences, cancel)[:, :width])
        return Embeddings(vectors, sum(map(len, sequences)), truncated)

    def _tokens(self, text: object) -> tuple[list[int], bool]:
        """The tokens that fit, and whether they are all."""
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        room = self.context - len(opening) - len(closing)
        if isinstance(text, str):
            read = valid_text(text[: room * _TOKEN_CHARACTERS])
            body = self._tokenizer.encode(read, room + 1)
            whole = len(body) <= room and len(text) <= room * _TOKEN_CHARACTERS
        else:
            body = self._unframed(text)
            whole = len(body) <= room
        return [*opening, *body[:room], *closing] or self._tokenizer.encode(" ", 1), whole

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

    def _compute(self, sequences: list[list[int]], cancel: threading.Event | None) -> Vectors:
        rows, size = [np.empty((0, self.dimensions), np.float32)], self._shape.batch_tokens
        try:
            for group in _groups(sequences, self._shape.step_tokens):
                with self._held(cancel):
                    for start in range(0, len(group[0]), size):
                        self._check_wanted(cancel)
                        with turn(library.release_threads):
                            last = self._model.step([t[start : start + size] for t in group], start)
                    self._weights.check()
                rows.append(last)
        finally:
            library.release_threads()
        return np.concatenate(rows)

    def _unit(self, vectors: Vectors) -> Vectors:
        if not np.isfinite(vectors).all():
            raise ModelFileError(f"{self.name} computes NaN for this input. Use another build.")
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)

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


def _groups(sequences: list[list[int]], step_tokens: int) -> Iterator[list[list[int]]]:
    """Neighbours that fit in one step. A longer text is a group by itself."""
    group: list[list[int]] = []
    for tokens in sequences:
        if group and (len(group) == MAX_TEXTS or sum(map(len, group)) + len(tokens) > step_tokens):
            yield group
            group = []
        group.append(tokens)
    if group:
        yield group


def _context(entry: ModelEntry, header: Header) -> int:
    """Never more than the model's own: past its table of positions, libllama ends the process."""
    own = _size(header, "context_length")
    if own < _MIN_CONTEXT:
        raise ModelFileError(f"{entry.name} states no usable context length. Get the file again.")
    return min(own, max(entry.context or DEFAULT_CONTEXT, _MIN_CONTEXT))


def _size(header: Header, key: str) -> int:
    value = header.get(key)
    value = max(value, default=0) if isinstance(value, tuple) else value  # one for each layer
    return value if isinstance(value, int) else 0
