"""What the drafters that run a model share: they guess only where that promises to pay."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import TypeAlias

from tenuto.core.errors import EngineError
from tenuto.core.model import SHORTLIST_BLOCK, Logits
from tenuto.core.sequence import Sequence
from tenuto.core.vocabulary import Vocabulary
from tenuto.decoding import sampling
from tenuto.decoding.decoder import Need
from tenuto.decoding.draft_budget import MAX_GUESSES, DraftBudget, GuessKind, by_confidence
from tenuto.decoding.drafters.drafter import Drafter, Guess, Guessing, is_greedy
from tenuto.decoding.model import DecodingModel

Drafting: TypeAlias = Generator[Need, Logits, tuple[int, float] | None]  # a token, and its chance

PRIOR = 0.7  # the acceptance rate that one starts with
_PRIOR_COST = 0.1
_RECOVERY_WEIGHT = 0.1  # so that one that did badly is tried again after a while
_LEAST_FREQUENT, _MOST_FREQUENT = 8192, 32768  # tokens; a quarter of a vocabulary, within these


class Costly(Drafter, ABC):
    def __init__(self, writer: DecodingModel, name: str) -> None:
        self._writer, self._name = writer, name
        # As a share of the writer's step, so that a slow spell does not leave it idle for ever.
        self._cost = GuessKind(("cost", name), _PRIOR_COST)
        self._is_damaged = self._to_show = False

    def draft(self, branch: Sequence, budget: DraftBudget, best: Guess | None) -> Guessing:
        if self._is_damaged or not (self._to_show or self._pays(branch, budget, best)):
            return None
        try:
            found = yield from self._next(branch, budget)
        except EngineError:  # which is no reason to lose the answer
            found, self._is_damaged = None, True
        if not found:
            return None
        token, confidence = found
        overall, agreed = self._overall(branch), best is not None and best.token == token
        return Guess(token, (by_confidence((overall.key, agreed), confidence), overall))

    @abstractmethod
    def _next(self, branch: Sequence, budget: DraftBudget) -> Drafting:
        """It calls `_spend` for each step."""

    def _spend(self, budget: DraftBudget, seconds: float) -> None:
        budget.spend(seconds)
        if step_seconds := self._writer.pace.seconds(1):
            self._writer.acceptance.learn(self._cost, seconds / step_seconds)

    @property
    def _share(self) -> float:
        return self._writer.acceptance.chance(self._cost)

    @property
    def _seconds(self) -> float:
        return self._share * self._writer.pace.seconds(1)

    def _sample(self, row: sampling.Row, branch: Sequence) -> tuple[int, float]:
        """With the writer's own noise, so that the two agree as often as they can."""
        token = sampling.choose(row, branch, self._writer.vocabulary.end_tokens)
        return token, sampling.probability(row, token)

    def _pays(self, branch: Sequence, budget: DraftBudget, best: Guess | None) -> bool:
        acceptance, overall = self._writer.acceptance, self._overall(branch)
        if not budget.reaches and acceptance.chance(overall) < overall.prior:
            acceptance.learn(overall, overall.prior, _RECOVERY_WEIGHT)
        if not budget.reaches and self._share > _PRIOR_COST:
            acceptance.learn(self._cost, _PRIOR_COST, _RECOVERY_WEIGHT / 2)
        without = budget.profit(acceptance.chance(best.kinds[0])) if best else 0
        return budget.profit(acceptance.chance(overall), self._seconds) > max(without, 0)

    def _overall(self, sequence: Sequence) -> GuessKind:
        return GuessKind((self._name, is_greedy(sequence)), PRIOR)


class Shortlist:
    """The tokens whose logits a drafter computes: the frequent ones, which tokenizers number first,
    the markers, and those of the conversation. The output can be a third of a drafter's weights."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        frequent = max(_LEAST_FREQUENT, min(vocabulary.size // 4, _MOST_FREQUENT))
        blocks = range(0, vocabulary.size, SHORTLIST_BLOCK)
        self._blocks, self._seen = bytearray(start < frequent for start in blocks), 0
        self._add([*vocabulary.markers.values(), *vocabulary.end_tokens])

    def after(self, tokens: list[int]) -> bytes:
        self._add(tokens[max(0, min(self._seen, len(tokens)) - MAX_GUESSES - 1) :])
        self._seen = len(tokens)
        return bytes(self._blocks)

    def _add(self, tokens: list[int]) -> None:
        for token in tokens:
            self._blocks[max(token, 0) // SHORTLIST_BLOCK] = True
