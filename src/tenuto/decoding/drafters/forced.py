"""Guesses the text that a grammar leaves no choice about, such as the rest of a key."""

import numpy as np

from tenuto.core.sequence import Sequence
from tenuto.decoding.draft_budget import GuessKind
from tenuto.decoding.drafters.drafter import Drafter, Guess
from tenuto.decoding.model import DecodingModel

_MOST_CHOICES = 32  # ways to cut the same text into tokens


class Forced(Drafter):
    def __init__(self, writer: DecodingModel) -> None:
        self._writer = writer

    def guess(self, branch: Sequence) -> Guess | None:
        """The longest token, if all the others that are allowed are starts of it."""
        writer = self._writer
        mask = writer.grammars.mask(branch)
        allowed = mask.allowed_after_guesses(branch.answer) if mask else None
        if allowed is None or not 0 < np.count_nonzero(allowed) <= _MOST_CHOICES:
            return None
        pieces = {writer.spell(int(token), branch): int(token) for token in np.flatnonzero(allowed)}
        if not all(map((longest := max(pieces, key=len)).startswith, pieces)):
            return None
        is_alone = len(pieces) == 1
        return Guess(pieces[longest], (GuessKind(("forced", is_alone), 0.99 if is_alone else 0.8),))
