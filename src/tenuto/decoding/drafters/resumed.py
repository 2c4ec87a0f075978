"""Guesses that a repeat goes on after a changed word, as in an edit or in a call with a new value.

    earlier   "city": "Rome", "units": "metric"
    now       "city": "Cairo  ->  ", "units": "metric"

Lookup would start again from one matching token, and take several rounds to trust it.
"""

from tenuto.core.sequence import Sequence
from tenuto.core.vocabulary import Vocabulary
from tenuto.decoding.draft_budget import DraftBudget, GuessKind
from tenuto.decoding.drafters.drafter import Guess, is_greedy
from tenuto.decoding.drafters.lookup import LONGEST, Lookup, find

_LEAST_RUN = 5  # tokens of a repeat that is worth resuming
_LONGEST_CHANGE = 5


class Resumed(Lookup):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._vocabulary = vocabulary
        self._seen = 0
        self._break: tuple[int, int] | None = None  # of the latest: in the original, and here

    def begin(self, sequence: Sequence, budget: DraftBudget) -> None:
        super().begin(sequence, budget)
        text = self._text
        for at in range(max(min(self._seen, len(text)), len(text) - LONGEST), len(text)):
            run = text[max(0, at - _LEAST_RUN) : at]
            start = text.rfind(run, 0, at - 1) if len(run) == _LEAST_RUN else -1
            if start >= 0 and text[start + _LEAST_RUN] != text[at]:
                self._break = start + _LEAST_RUN, at
        self._seen = len(text)

    def guess(self, branch: Sequence) -> Guess | None:
        source, at = self._break or (0, 0)
        since = self._text_of(branch)[at:]
        if not (at and 0 < len(since) <= _LONGEST_CHANGE + LONGEST):
            return None
        original = self._text[source : min(at, source + _LONGEST_CHANGE + len(since) + 1)]
        if match := find(since, original):
            token, length = match.token, min(match.length, 4)
        elif len(since) < _LONGEST_CHANGE and (ends := self._after_a_word(original)):
            token, length = ends, -len(since)
        else:
            return None
        kind = GuessKind(("resumed", is_greedy(branch), length), 0.7 if length > 0 else 0.25)
        return Guess(token, (kind,))

    def _after_a_word(self, original: str) -> int | None:
        tokens = (token for token in map(ord, original[1:]) if token < self._vocabulary.size)
        return next((one for one in tokens if not self._vocabulary.piece(one)[:1].isalnum()), None)
