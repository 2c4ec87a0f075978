"""Refuses a text that is far too long for its context, without tokenizing all of it.

Tokenizing takes about a second and 100 MB for each megabyte. Here a long text is counted piece by
piece, and only until the context is full.
"""

from collections.abc import Sequence

from tenuto.core.errors import ContextOverflowError
from tenuto.core.messages import valid_text
from tenuto.core.vocabulary import Vocabulary

_CHARS_PER_TOKEN = 8  # up to so many for each token of the context, an exact count is cheap
_PIECE_CHARS = 4096
_CALL_TOKENS = 4  # no template writes a call in fewer
_CUT_TOKENS = 8  # more than a cut adds, be it in the middle of a word


class SizeCheck:
    """For one request. A piece that it has seen before costs nothing."""

    def __init__(self, vocabulary: Vocabulary, context: int) -> None:
        self._vocabulary, self._context = vocabulary, context
        self._counts: dict[str, int] = {}

    def check(self, texts: Sequence[str], calls: int = 0) -> None:
        """Raises if a prompt with all of `texts`, or so many tool calls, is sure not to fit."""
        if (at_least := _CALL_TOKENS * calls) >= self._context:
            raise ContextOverflowError(at_least, self._context, at_least=True)
        if sum(map(len, texts)) <= _CHARS_PER_TOKEN * self._context:
            return
        at_least = 0
        for text in texts:
            for start in range(0, len(text), _PIECE_CHARS):
                at_least += self._count(text[start : start + _PIECE_CHARS])
                if at_least >= self._context:
                    raise ContextOverflowError(at_least, self._context, at_least=True)

    def _count(self, piece: str) -> int:
        if piece not in self._counts:
            tokens = self._vocabulary.encode(valid_text(piece), markers=True)
            self._counts[piece] = max(0, len(tokens) - _CUT_TOKENS)
        return self._counts[piece]
