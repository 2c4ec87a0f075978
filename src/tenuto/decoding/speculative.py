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
from tenuto.decoding.draft_budget import DraftBudget, GuessKind, by_confidence
from tenuto.decoding.lookup import Lookup
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.plain import PlainDecoder

_MIN_ANSWER_TOKENS = 48  # tokens that any answer is expected to go on for
_PRIOR = 0.7  # the acceptance rate that a drafter starts with
_RECOVERY_WEIGHT = 0.1  # so that a drafter that did badly is tried again after a while


class _Guess(NamedTuple):
    token: int
    kinds: tuple[GuessKind, ...]  # their rates learn from its outcome; the first gives its chance


class SpeculativeDecoder(PlainDecoder):
    """For one generation. Guesses by lookup, or by a `drafter` where that promises more."""

    def __init__(self, writer: DecodingModel, drafter: DecodingModel | None = None) -> None:
        super().__init__(writer)
        self._drafter = drafter
        self._unread: int | None = None  # prompt tokens that the drafter has yet to read

    def round(self, sequence: Sequence) -> Round:
        writer, budget = self.writer, self.writer.budget(sequence)
        guesses = yield from self._guess(sequence, budget)
        tokens = [guess.token for guess in guesses]
        preview = budget.preview([writer.spell(token, sequence) for token in tokens])
        logits = yield writer.need(sequence, tokens[: len(budget.reaches)], preview)

        branch = sequence.branch()
        for row, guess in zip_longest(logits, guesses):
            branch.append(segment := writer.write(row, branch))
            accepted = guess is not None and segment.tokens == (guess.token,)
            for kind in guess.kinds if guess else ():
                writer.acceptance.learn(kind, accepted)
            if segment.ends or not accepted:
                break
        return branch.segments[len(sequence.segments) :]

    def _guess(
        self, sequence: Sequence, budget: DraftBudget
    ) -> Generator[Need, Logits, list[_Guess]]:
        """The budget may have refused the last guess. Its outcome still updates the rates."""
        to_show = sequence.settings.preview and not sequence.segments  # the prompt takes long
        if not (sequence.segments or to_show):  # nothing may delay the first token
            return []
        branch, lookup, guesses = sequence.branch(), Lookup(sequence.tokens), list[_Guess]()
        drafter = self._drafter if to_show or self._should_use_drafter(sequence, budget) else None
        while True:
            guess = self._looked_up(lookup, sequence)
            wanted = drafter and (to_show or self._drafting_pays(drafter, branch, budget, guess))
            if drafter and wanted and drafter.can_read(branch):
                guess = yield from self._drafted(drafter, branch, guess)
                budget.spend(drafter.pace.seconds(1))
            if guess is None:
                return guesses
            guesses.append(guess)
            if not budget.take(self._chance(guess), to_show=to_show):
                return guesses
            branch.append(Segment("", (guess.token,), b""))
            lookup.append(guess.token)

    def _looked_up(self, lookup: Lookup, sequence: Sequence) -> _Guess | None:
        if not (match := lookup.match()) or match.token in self.writer.vocabulary.end_tokens:
            return None
        prior = match.length / (match.length + 3)
        return _Guess(
            match.token, (GuessKind(("lookup", _is_greedy(sequence), match.length), prior),)
        )

    def _drafted(
        self, drafter: DecodingModel, branch: Sequence, looked_up: _Guess | None
    ) -> Generator[Need, Logits, _Guess | None]:
        """The drafter's guess. It samples with the main model's noise, but without a grammar."""
        row, vocabulary = (yield drafter.need(branch))[0], self.writer.vocabulary
        try:
            token = sampling.choose(row, branch, vocabulary.end_tokens)
        except EngineError:  # a damaged drafter is no reason to lose the answer
            self._drafter = None
            return None
        if token in vocabulary.end_tokens or token >= vocabulary.size:
            return None
        overall, agreed = _overall(drafter, branch), looked_up and looked_up.token == token
        kind = by_confidence((overall.key, bool(agreed)), sampling.probability(row, token))
        return _Guess(token, (kind, overall, *(looked_up.kinds if looked_up and agreed else ())))

    def _drafting_pays(
        self,
        drafter: DecodingModel,
        branch: Sequence,
        budget: DraftBudget,
        looked_up: _Guess | None,
    ) -> bool:
        acceptance, overall = self.writer.acceptance, _overall(drafter, branch)
        if not budget.reaches and acceptance.chance(overall) < overall.prior:
            acceptance.learn(overall, overall.prior, _RECOVERY_WEIGHT)
        without = budget.profit(self._chance(looked_up)) if looked_up else 0
        return budget.profit(acceptance.chance(overall), drafter.pace.seconds(1)) > max(without, 0)

    def _should_use_drafter(self, sequence: Sequence, budget: DraftBudget) -> bool:
        """A drafter must read the prompt first, which a short answer to a long one never repays.
        An answer is expected to go on for as long as it has."""
        if not (drafter := self._drafter) or self._unread == 0:
            return bool(drafter)
        if self._unread is None:  # an earlier turn of this conversation may be in its cache
            reader, prompt = Owner.of(sequence), list(sequence.prompt)
            cached = (owner.reusable(reader, read, prompt) for owner, read in drafter.last_read)
            self._unread = len(prompt) - max(cached, default=0)
        written = len(sequence.tokens) - len(sequence.prompt)
        rounds = max(written, min(_MIN_ANSWER_TOKENS, sequence.max_tokens)) / 2
        chance = self.writer.acceptance.chance(_overall(drafter, sequence))
        token_seconds = drafter.pace.token_seconds or self.writer.pace.token_seconds / 8
        profit = budget.profit(max(chance, _PRIOR), drafter.pace.seconds(1))
        if self._unread * token_seconds <= rounds * profit:
            self._unread = 0
            drafter.last_read.append((Owner.of(sequence), list(sequence.prompt)))
        return self._unread == 0

    def _chance(self, guess: _Guess) -> float:
        return self.writer.acceptance.chance(guess.kinds[0])


def _overall(drafter: DecodingModel, sequence: Sequence) -> GuessKind:
    return GuessKind((drafter.name, _is_greedy(sequence)), _PRIOR)


def _is_greedy(sequence: Sequence) -> bool:
    return sequence.settings.temperature == 0
