"""Which specialist writes next."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tenuto.decoding.examples import CODE, GENERAL, MATH
from tenuto.team import Specialist

Embed = Callable[[Sequence[str]], NDArray[np.float32]]


class Topics:
    def __init__(self, specialists: Sequence[Specialist], embed: Embed) -> None:
        first = {each.topic: index for index, each in reversed(list(enumerate(specialists)))}
        groups = [(None, GENERAL), (first.get("math"), MATH), (first.get("code"), CODE)]
        groups += [(i, each.examples) for i, each in enumerate(specialists) if each.examples]
        self._embed, self._writers = embed, [writer for writer, _ in groups]
        centres = np.array([embed(texts).mean(axis=0) for _, texts in groups])
        self._centres = centres / np.linalg.norm(centres, axis=1, keepdims=True)

    def choose(self, question: str, answer: str, current: int | None) -> int | None:
        """An index into the specialists, or None for the general model."""
        text = (answer[-120:] if answer else question[:600]).strip()
        if not text or 0 < len(answer) < 40:
            return current
        scores = self._centres @ self._embed([text])[0]
        scores += [0.1 * (bool(answer) and writer == current) for writer in self._writers]
        return self._writers[int(scores.argmax())]
