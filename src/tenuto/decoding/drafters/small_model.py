"""Guesses by a smaller model with the same tokenizer. It samples with the writer's noise."""

from tenuto.core.errors import EngineError
from tenuto.core.sequence import Sequence
from tenuto.core.sharing import Owner
from tenuto.decoding import sampling
from tenuto.decoding.draft_budget import DraftBudget, GuessKind, by_confidence
from tenuto.decoding.drafters.drafter import Drafter, Guess, Guessing, is_greedy
from tenuto.decoding.model import DecodingModel

_MIN_ANSWER_TOKENS = 48  # tokens that any answer is expected to go on for
_PRIOR = 0.7  # the acceptance rate that it starts with
_RECOVERY_WEIGHT = 0.1  # so that one that did badly is tried again after a while


class SmallModel(Drafter):
    def __init__(self, writer: DecodingModel, small: DecodingModel) -> None:
        self._writer, self._small = writer, small
        self._unread: int | None = None  # prompt tokens that it has yet to read
        self._is_damaged = self._is_wanted = self._to_show = False

    def begin(self, sequence: Sequence, budget: DraftBudget) -> None:
        self._to_show = not sequence.segments
        self._is_wanted = self._to_show or self._is_worth_reading(sequence, budget)

    def draft(self, branch: Sequence, budget: DraftBudget, best: Guess | None) -> Guessing:
        small, vocabulary = self._small, self._writer.vocabulary
        is_able = self._is_wanted and not self._is_damaged and small.can_read(branch)
        if not (is_able and (self._to_show or self._pays(branch, budget, best))):
            return None
        row = (yield small.need(branch))[0]
        budget.spend(small.pace.seconds(1))
        try:
            token = sampling.choose(row, branch, vocabulary.end_tokens)
        except EngineError:  # which is no reason to lose the answer
            self._is_damaged = True
            return None
        overall, agreed = self._overall(branch), best is not None and best.token == token
        kind = by_confidence((overall.key, agreed), sampling.probability(row, token))
        return Guess(token, (kind, overall))

    def _pays(self, branch: Sequence, budget: DraftBudget, best: Guess | None) -> bool:
        acceptance, overall = self._writer.acceptance, self._overall(branch)
        if not budget.reaches and acceptance.chance(overall) < overall.prior:
            acceptance.learn(overall, overall.prior, _RECOVERY_WEIGHT)
        without = budget.profit(acceptance.chance(best.kinds[0])) if best else 0
        seconds = self._small.pace.seconds(1)
        return budget.profit(acceptance.chance(overall), seconds) > max(without, 0)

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
        token_seconds = small.pace.token_seconds or writer.pace.token_seconds / 8
        profit = budget.profit(max(chance, _PRIOR), small.pace.seconds(1))
        if self._unread * token_seconds <= rounds * profit:
            self._unread = 0
            small.last_read.append((Owner.of(sequence), list(sequence.prompt)))
        return self._unread == 0

    def _overall(self, sequence: Sequence) -> GuessKind:
        return GuessKind((self._small.name, is_greedy(sequence)), _PRIOR)
