"""Which specialist writes next.

A text gets a score for each topic from its embedding. The built-in topics have enough examples for
a ridge regression, which scores near 1 for a text's own topic and near 0 for the others. A user's
topic may have only two, so it is scored by similarity, and wins where that passes a floor.

A choice depends on its arguments alone, so that a restored generation goes the same way.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tenuto.core.team import Specialist
from tenuto.decoding.examples import CODE, GENERAL, MATH

Embed: TypeAlias = Callable[[Sequence[str]], NDArray[np.float32]]
_Array: TypeAlias = NDArray[np.float64]

_RIDGE = 1.0
_FLOOR = 0.2  # a similarity that unrelated texts seldom reach
_GAIN = 3.0  # turns similarity above the floor into the regression's units
_EXAMPLE_DISCOUNT = 0.3  # taken off the similarity to a single example
_SWITCH_MARGIN = 0.3  # the lead needed to switch models, since the next one must catch up

_MIN_PASSAGE, _MAX_PASSAGE = 40, 240  # characters
_SPECIALIST_PASSAGE = 70  # one sentence of a word problem's solution may sound like a story
_HEAD, _TAIL = 400, 200  # of a long question, whose request stands at one end or the other
_CACHED = 256

_BOUNDARY = re.compile(r"(?<=[.!?])[\"'\u201d)*]*\s+|\n")
# The one search that reads the whole answer. Its literal start makes it fast.
_FENCE = re.compile(r"(```(?<!````)`*)([^`\n]*)$", re.MULTILINE)
_INDENT = re.compile(r"[ \t]*(?:[-*>] +|\d+\. +)?")
_MAX_INDENT = 24


class Topics:
    """Threads may share it. `embed` gives a unit vector for each text."""

    def __init__(self, specialists: Sequence[Specialist], embed: Embed) -> None:
        self._embed = embed
        self._scores = lru_cache(_CACHED)(self._score)
        own = {index: each.examples for index, each in enumerate(specialists) if each.examples}
        self._coders = _specialists_for(specialists, "code")
        self._writers = [None, _specialists_for(specialists, "math")[0], self._coders[0], *own]

        built_in = [self._vectors(texts) for texts in (GENERAL, MATH, CODE)]
        self._origin = np.concatenate(built_in).mean(axis=0)  # what all texts have in common
        built_in = [vectors - self._origin for vectors in built_in]
        self._weights, self._shares = _regression(built_in)
        self._own = [self._vectors(texts) - self._origin for texts in own.values()]
        self._centres = np.array([_centre(vectors) for vectors in built_in + self._own])

    def choose(self, question: str, answer: str, current: int | None) -> int | None:
        """An index into the specialists, or None for the general model.

        `current` wrote the end of `answer`, which is empty or ends a sentence or a line.
        """
        if not answer:
            return self._best(_head_and_tail(question), None, 0.0)
        if (recent := _recent_prose(answer)) is None:
            coder = self._coders[0]
            return current if coder is None or current in self._coders else coder
        length = _MIN_PASSAGE if current is None else _SPECIALIST_PASSAGE
        return self._best(_passage(recent, length), current, _SWITCH_MARGIN)

    def _best(self, text: str, current: int | None, margin: float) -> int | None:
        if not text:
            return current
        bonus = [margin * (writer == current) for writer in self._writers]
        return self._writers[int(np.argmax(self._scores(text) + bonus))]

    def _score(self, text: str) -> _Array:
        """One for each of `_writers`. A text is embedded alone: a batch would change its bits."""
        vector = self._vectors([text])[0] - self._origin
        built_in = vector @ self._weights + self._shares
        similarity = self._centres @ vector
        # A narrow topic such as SQL must not take all the code from a specialist for code.
        rivals = [similarity[topic] for topic in (1, 2) if self._writers[topic] is not None]
        nearest = [(examples @ vector).max() - _EXAMPLE_DISCOUNT for examples in self._own]
        leads = np.maximum(similarity[len(built_in) :], nearest) - max([_FLOOR, *rivals])
        return np.concatenate([built_in, built_in.max() + _GAIN * leads])

    def _vectors(self, texts: Sequence[str]) -> _Array:
        return np.asarray(self._embed([_head_and_tail(text) for text in texts]), np.float64)


def _specialists_for(specialists: Sequence[Specialist], topic: str) -> Sequence[int | None]:
    """The specialists for a topic, or else the general model."""
    return [index for index, each in enumerate(specialists) if each.topic == topic] or [None]


def _regression(groups: list[_Array]) -> tuple[_Array, _Array]:
    """The weights and intercepts that tell to which group a centred vector belongs."""
    vectors = np.concatenate(groups)
    labels = np.repeat(np.eye(len(groups)), [len(group) for group in groups], axis=0)
    gram = vectors @ vectors.T + _RIDGE * np.eye(len(vectors))
    return vectors.T @ np.linalg.solve(gram, labels), labels.mean(axis=0)


def _centre(vectors: _Array) -> _Array:
    total: _Array = vectors.sum(axis=0)
    return total / max(float(np.linalg.norm(total)), 1e-12)


def _head_and_tail(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _HEAD + _TAIL else text[:_HEAD] + text[-_TAIL:]


def _recent_prose(answer: str) -> str | None:
    """None inside a block of code. After one, the prose goes on from where it was before it."""
    prose, start, opening = "", 0, ""
    for fence in _FENCE.finditer(answer):
        before = answer[max(0, fence.start() - _MAX_INDENT) : fence.start()]
        # Small models also open a block in mid-line, where only a language's name shows it.
        if not (_INDENT.fullmatch(before.rpartition("\n")[2]) or fence[2].isalnum()):
            continue
        if not opening:
            prose, opening = (prose + answer[start : fence.start()])[-_MAX_PASSAGE:], fence[1]
        elif len(fence[1]) >= len(opening) and not fence[2].strip():
            start, opening = fence.end(), ""
    return None if opening else (prose + answer[start:])[-_MAX_PASSAGE:]


def _passage(text: str, length: int) -> str:
    """The fewest last sentences that reach `length`, or all. Nothing if too little to judge."""
    text = text.strip()
    starts = [boundary.end() for boundary in _BOUNDARY.finditer(text)]
    start = max((at for at in starts if len(text) - at >= length), default=0)
    return text[start:] if len(text) >= _MIN_PASSAGE else ""
