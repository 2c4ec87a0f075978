"""Guesses by the model's own MTP head."""

from tenuto.core.model import Head
from tenuto.core.sequence import Sequence
from tenuto.decoding.draft_budget import DraftBudget
from tenuto.decoding.drafters.costly import Costly, Drafting, Shortlist
from tenuto.decoding.model import DecodingModel


class OwnHead(Costly):
    def __init__(self, writer: DecodingModel, head: Head) -> None:
        super().__init__(writer, "head")
        self._head, self._shortlist = head, Shortlist(writer.vocabulary)
        self._sure = 0

    def begin(self, sequence: Sequence, budget: DraftBudget) -> None:
        self._sure = len(sequence.tokens)

    def _next(self, branch: Sequence, budget: DraftBudget) -> Drafting:
        yield from ()  # its steps are too short to be worth sharing
        row = self._head.guess(branch.tokens, self._sure, self._shortlist.after(branch.tokens))
        if row is None:
            return None
        self._spend(budget, self._head.seconds)
        return self._sample(row, branch)
