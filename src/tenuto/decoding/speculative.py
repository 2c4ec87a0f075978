"""Lossless speculation: guess some tokens, and check them all in one step.

Each token is chosen from the same logits, and with the same noise, as without any guess. Guesses
only decide how many of those rows one step yields.
"""

from collections.abc import Generator
from itertools import zip_longest
from typing import NamedTuple

from tenuto.core.errors import EngineError
from tenuto.core.model import Logits
from tenuto.core.sequence import Segment, Sequence
from tenuto.core.sharing import Owner
from tenuto.decoding import sampling
from tenuto.decoding.decoder import Need, Round
from tenuto.decoding.draft_budget import Budget, GuessKind, by_confidence
from tenuto.decoding.lookup import Lookup
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.plain import PlainDecoder

_LEAST_ANSWER = 48  # tokens that any answer is expected to go on for
_PRIOR = 0.7  # that a drafter is right
_RELENTING = 0.1  # so that a drafter that did badly is tried again after a while


class _Guess(NamedTuple):
    token: int
    kinds: tuple[GuessKind, ...]  # to be told how it fared; the first gives its chance


class SpeculativeDecoder(PlainDecoder):
    """For one generation. Guesses by lookup, or by a `drafter` where that promises more."""

    def __init__(self, writer: DecodingModel, drafter: DecodingModel | None = None) -> None:
        super().__init__(writer)
        self._drafter = drafter
        self._unread: int | None = None  # of the prompt, by the drafter

    def round(self, sequence: Sequence) -> Round:
        writer, budget = self.writer, self.writer.budget(sequence)
        guesses = yield from self._guess(sequence, budget)
        tokens = [guess.token for guess in guesses]
        preview = budget.preview([writer.spell(token, sequence) for token in tokens])
        logits = yield writer.need(sequence, tokens[: len(budget.reaches)], preview)

        draft = sequence.branch()
        for row, guess in zip_longest(logits, guesses):
            draft.append(segment := writer.write(row, draft))
            came_true = guess is not None and segment.tokens == (guess.token,)
            for kind in guess.kinds if guess else ():
                writer.odds.learn(kind, came_true)
            if segment.ends or not came_true:
                break
        return draft.segments[len(sequence.segments) :]

    def _guess(self, sequence: Sequence, budget: Budget) -> Generator[Need, Logits, list[_Guess]]:
        """The last may be one that the budget did not take. It still teaches the odds, for free."""
        to_show = sequence.settings.preview and not sequence.segments  # the prompt takes long
        if not (sequence.segments or to_show):  # nothing may delay the first token
            return []
        draft, lookup, guesses = sequence.branch(), Lookup(sequence.tokens), list[_Guess]()
        drafter = self._drafter if to_show or self._worth_waking(sequence, budget) else None
        while True:
            guess = self._looked_up(lookup, sequence)
            wanted = drafter and (to_show or self._drafting_pays(drafter, draft, budget, guess))
            if drafter and wanted and drafter.can_read(draft):
                guess = yield from self._drafted(drafter, draft, guess)
                budget.spend(drafter.pace.seconds(1))
            if guess is None:
                return guesses
            guesses.append(guess)
            if not budget.take(self._chance(guess), to_show=to_show):
                return guesses
            draft.append(Segment("", (guess.token,), b""))
            lookup.append(guess.token)

    def _looked_up(self, lookup: Lookup, sequence: Sequence) -> _Guess | None:
        if not (match := lookup.match()) or match.token in self.writer.vocabulary.end_tokens:
            return None
        prior = match.length / (match.length + 3)
        return _Guess(
            match.token, (GuessKind(("lookup", _is_greedy(sequence), match.length), prior),)
        )

    def _drafted(
        self, drafter: DecodingModel, draft: Sequence, looked_up: _Guess | None
    ) -> Generator[Need, Logits, _Guess | None]:
        """With the writer's noise, so that it guesses a sampled token too, but with no grammar."""
        row, vocabulary = (yield drafter.need(draft))[0], self.writer.vocabulary
        try:
            token = sampling.choose(row, draft, vocabulary.end_tokens)
        except EngineError:  # a damaged drafter is no reason to lose the answer
            self._drafter = None
            return None
        if token in vocabulary.end_tokens or token >= vocabulary.size:
            return None
        overall, seconded = _overall(drafter, draft), looked_up and looked_up.token == token
        kind = by_confidence((overall.key, bool(seconded)), sampling.probability(row, token))
        return _Guess(token, (kind, overall, *(looked_up.kinds if looked_up and seconded else ())))

    def _drafting_pays(
        self, drafter: DecodingModel, draft: Sequence, budget: Budget, looked_up: _Guess | None
    ) -> bool:
        odds, overall = self.writer.odds, _overall(drafter, draft)
        if not budget.reaches and odds.chance(overall) < overall.prior:
            odds.learn(overall, overall.prior, _RELENTING)
        without = budget.profit(self._chance(looked_up)) if looked_up else 0
        return budget.profit(odds.chance(overall), drafter.pace.seconds(1)) > max(without, 0)

    def _worth_waking(self, sequence: Sequence, budget: Budget) -> bool:
        """A drafter must read the prompt first, which a short answer to a long one never repays.
        An answer is expected to go on for as long as it has."""
        if not (drafter := self._drafter) or self._unread == 0:
            return bool(drafter)
        if self._unread is None:  # an earlier turn of this conversation may be in its cache
            reader, prompt = Owner.of(sequence), list(sequence.prompt)
            cached = (owner.reusable(reader, read, prompt) for owner, read in drafter.last_read)
            self._unread = len(prompt) - max(cached, default=0)
        written = len(sequence.tokens) - len(sequence.prompt)
        rounds = max(written, min(_LEAST_ANSWER, sequence.max_tokens)) / 2
        chance = self.writer.odds.chance(_overall(drafter, sequence))
        token_seconds = drafter.pace.token_seconds or self.writer.pace.token_seconds / 8
        profit = budget.profit(max(chance, _PRIOR), drafter.pace.seconds(1))
        if self._unread * token_seconds <= rounds * profit:
            self._unread = 0
            drafter.last_read.append((Owner.of(sequence), list(sequence.prompt)))
        return self._unread == 0

    def _chance(self, guess: _Guess) -> float:
        return self.writer.odds.chance(guess.kinds[0])


def _overall(drafter: DecodingModel, sequence: Sequence) -> GuessKind:
    return GuessKind((drafter.name, _is_greedy(sequence)), _PRIOR)


def _is_greedy(sequence: Sequence) -> bool:
    return sequence.settings.temperature == 0
