"""Guesses by a smaller model with the same tokenizer."""

from dataclasses import replace
from functools import cached_property

from tenuto.core.sequence import Sequence
from tenuto.core.sharing import Owner
from tenuto.decoding.draft_budget import DraftBudget
from tenuto.decoding.drafters.costly import PRIOR, Costly, Drafting, Shortlist
from tenuto.decoding.model import DecodingModel

_MIN_ANSWER_TOKENS = 48  # tokens that any answer is expected to go on for


class SmallModel(Costly):
    previews = True

    def __init__(self, writer: DecodingModel, small: DecodingModel) -> None:
        super().__init__(writer, small.name)
        self._small = small
        self._unread: int | None = None  # prompt tokens that it has yet to read
        self._is_wanted = False

    def begin(self, sequence: Sequence, budget: DraftBudget) -> None:
        self._to_show = not sequence.segments
        self._is_wanted = self._to_show or self._is_worth_reading(sequence, budget)

    @cached_property
    def _shortlist(self) -> Shortlist:
        return Shortlist(self._small.vocabulary)

    def _next(self, branch: Sequence, budget: DraftBudget) -> Drafting:
        if not (self._is_wanted and self._small.can_read(branch)):
            return None
        need = self._small.need(branch)
        logits = yield replace(need, shortlist=self._shortlist.after(need.tokens))
        self._spend(budget, self._small.pace.seconds(1))
        return self._sample(logits[0], branch)

    def _is_worth_reading(self, sequence: Sequence, budget: DraftBudget) -> bool:
        """It must read the prompt first, which a short answer to a long one never repays.
        An answer is expected to go on for as long as it has."""
        small, writer = self._small, self._writer
        if self._unread == 0:
            return True
        if self._unread is None:  # an earlier turn of this conversation may be in its cache
            reader, prompt = Owner.of(sequence), list(sequence.prompt)
            cached = (owner.reusable(reader, read, prompt) for owner, read in small.last_read)
            self._unread = len(prompt) - max(cached, default=0)
        written = len(sequence.tokens) - len(sequence.prompt)
        rounds = max(written, min(_MIN_ANSWER_TOKENS, sequence.max_tokens)) / 2
        chance = writer.acceptance.chance(self._overall(sequence))
        token_seconds = self._share * writer.pace.token_seconds
        profit = budget.profit(max(chance, PRIOR), self._seconds)
        if self._unread * token_seconds <= rounds * profit:
            self._unread = 0
            small.last_read.append((Owner.of(sequence), list(sequence.prompt)))
        return self._unread == 0
