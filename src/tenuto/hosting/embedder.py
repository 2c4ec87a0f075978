"""Texts as vectors."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tenuto.backend.embedding import Vectors, pooling
from tenuto.backend.unsupported import check_is_model, check_is_no_reranker, is_reranker
from tenuto.core import checks
from tenuto.core.errors import SettingsError, UnsupportedModelError
from tenuto.formats.header import Header
from tenuto.hosting.encoder import TextEncoder, Window

Texts: TypeAlias = str | Sequence[str | Sequence[int]]


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: Vectors  # a row of length 1 for each text
    tokens: int  # that were read
    truncated: int  # texts that were cut to the context


def kind_of(header: Header) -> str | None:
    """What a model is, unless it writes text."""
    if is_reranker(header):
        return "a reranker"
    return "an embedding model" if pooling(header) else None


class Embedder(TextEncoder):
    """A loaded embedding model."""

    @staticmethod
    def check(header: Header, name: str) -> None:
        check_is_model(header, name)
        check_is_no_reranker(header, name)
        if not pooling(header):
            raise UnsupportedModelError(
                f"{name} is not an embedding model. "
                "Use one such as sentence-transformers/all-MiniLM-L6-v2."
            )

    @property
    def dimensions(self) -> int:
        return self._model.dimensions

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
        outputs, truncated = self._outputs(each, truncate, cancel)
        sums, tokens = np.zeros((len(texts), self.dimensions)), 0
        for window, vector in outputs:
            sums[window.text] += window.weight * _unit(vector)
            tokens += len(window.tokens)
        return Embeddings(_unit(sums[:, :width]), tokens, truncated)

    def _windows(
        self, index: int, text: str | list[int], cancel: threading.Event | None
    ) -> Iterator[Window]:
        """At least one. The text is tokenized only as far as they are asked for."""
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        room = self.context - len(opening) - len(closing)
        tokens = self._tokens(text, cancel) if isinstance(text, str) else iter(text)
        body = list(islice(tokens, room))
        framed = [*opening, *body, *closing] or list(self._tokens(" ", cancel))[:1]
        yield Window(index, framed, len(body) or 1)
        while body := list(islice(tokens, room)):
            yield Window(index, [*opening, *body, *closing], len(body))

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


def _unit(vectors: NDArray[np.floating]) -> Vectors:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)
