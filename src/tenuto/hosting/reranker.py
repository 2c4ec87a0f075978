"""Documents, in the order of how well they answer a query."""

import math
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from tenuto.backend.unsupported import check_is_model, is_reranker
from tenuto.core import checks
from tenuto.core.errors import SettingsError, UnsupportedModelError
from tenuto.formats.header import Header
from tenuto.hosting.encoder import TextEncoder, Window

_TEMPLATE = "tokenizer.chat_template.rerank"


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]
    score: float


@dataclass(frozen=True, slots=True)
class Ranking:
    results: tuple[Ranked, ...]  # the best first
    tokens: int  # that were read
    truncated: int  # documents that were cut to the context


class Reranker(TextEncoder):
    """A loaded cross-encoder, which reads the query and a document together."""

    @staticmethod
    def check(header: Header, name: str) -> None:
        check_is_model(header, name)
        if not is_reranker(header):
            raise UnsupportedModelError(
                f"{name} is not a reranker. Use one such as cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        if not any(tensor.name.startswith("cls.") for tensor in header.tensors):
            raise UnsupportedModelError(f"{name} lacks its scoring layer. Use another build.")

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool | None = None,
        cancel: threading.Event | None = None,
    ) -> Ranking:
        """A document that exceeds the context is read in windows, and gets the best one's score.

        `truncate=True` cuts it at its end instead, and False refuses it. Setting `cancel` ends the
        call with `EngineError`.
        """
        self._owner.check()
        if not isinstance(query, str):
            raise checks.invalid("query", query, "text")
        is_list = isinstance(documents, Sequence) and not isinstance(documents, str | bytes)
        if not (is_list and all(isinstance(document, str) for document in documents)):
            raise checks.invalid("documents", documents, "a list of texts")
        count = len(documents) if top_n is None else checks.integer("top_n", top_n, 0)
        truncate = None if truncate is None else checks.flag("truncate", truncate)
        before, after = self._frame(query, cancel)
        each = (self._windows(n, text, before, after, cancel) for n, text in enumerate(documents))
        outputs, truncated = self._outputs(each, truncate, cancel)
        scores, tokens = [-math.inf] * len(documents), 0
        for window, output in outputs:
            scores[window.text] = max(scores[window.text], self._score(float(output[0])))
            tokens += len(window.tokens)
        ranked = sorted(map(Ranked, range(len(scores)), scores), key=lambda one: -one.score)
        return Ranking(tuple(ranked[:count]), tokens, truncated)

    def _frame(self, query: str, cancel: threading.Event | None) -> tuple[list[int], list[int]]:
        """The tokens before each document, and those after it."""
        asked = list(islice(self._tokens(query, cancel), self.context))
        with self._held(cancel):
            first, between, last = self._template_parts() or self._tokenizer.around_pair()
        if len(first + asked + between + last) > (most := self.context * 7 // 8):
            raise SettingsError(f"query is longer than about {most} tokens. Shorten it.")
        return first + asked + between, last

    def _template_parts(self) -> list[list[int]]:
        """A model that was trained on a prompt has that in its file, as Qwen3's do."""
        texts = re.split(r"\{query\}|\{document\}", str(self.header.metadata.get(_TEMPLATE)))
        encode = self._weights.vocabulary.encode
        return [encode(text, markers=True) for text in texts] if len(texts) == 3 else []

    def _windows(
        self,
        index: int,
        text: str,
        before: list[int],
        after: list[int],
        cancel: threading.Event | None,
    ) -> Iterator[Window]:
        room, tokens = self.context - len(before) - len(after), self._tokens(text, cancel)
        yield Window(index, [*before, *islice(tokens, room), *after], second=len(before))
        while body := list(islice(tokens, room)):
            yield Window(index, [*before, *body, *after], second=len(before))

    def _score(self, output: float) -> float:
        """From 0 to 1, unless the model's makers chose its raw output. Qwen3's is that already."""
        is_raw = self.header.get("classifier.raw_scores", "qwen3" in self.header.architecture)
        return output if is_raw else 0.5 + 0.5 * math.tanh(output / 2)
