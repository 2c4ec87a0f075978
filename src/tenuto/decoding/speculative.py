"""Lossless speculation: guess some tokens, and check them all in one step.

Each token is chosen from the same logits, and with the same noise, as without any guess. Guesses
only decide how many of those rows one step yields.
"""

from collections.abc import Generator
from itertools import zip_longest

from tenuto.core.model import Logits
from tenuto.core.sequence import Segment, Sequence
from tenuto.decoding.decoder import Need, Round
from tenuto.decoding.draft_budget import DraftBudget
from tenuto.decoding.drafters.drafter import Drafter, Guess
from tenuto.decoding.drafters.mix import drafters_for
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.plain import PlainDecoder


class SpeculativeDecoder(PlainDecoder):
    """For one generation. At each place it takes the guess whose kind has come true most often."""

    def __init__(self, writer: DecodingModel, small: DecodingModel | None = None) -> None:
        super().__init__(writer)
        self.drafters = drafters_for(writer, small)
        # What the prompt repeats at an answer's start is the template, or an earlier answer.
        self._first_preview = [one for one in self.drafters if one.previews] or self.drafters

    def round(self, sequence: Sequence) -> Round:
        writer, budget = self.writer, self.writer.budget(sequence)
        places = yield from self._guess(sequence, budget)
        tokens = [guesses[0].token for guesses in places]
        preview = budget.preview([writer.spell(token, sequence) for token in tokens])
        logits = yield (need := writer.need(sequence, tokens[: len(budget.reaches)], preview))

        branch = sequence.branch()
        for row, guesses in zip_longest(logits, places):
            branch.append(segment := writer.write(row, branch))
            for guess in guesses or ():
                for kind in guess.kinds:
                    writer.acceptance.learn(kind, segment.tokens == (guess.token,))
            if segment.ends or not guesses or segment.tokens != (guesses[0].token,):
                break
        for drafter in self.drafters:
            drafter.checked(need.tokens, logits, branch)
        return branch.segments[len(sequence.segments) :]

    def _guess(
        self, sequence: Sequence, budget: DraftBudget
    ) -> Generator[Need, Logits, list[list[Guess]]]:
        """All the guesses for each place, the likeliest first. The budget may have refused the
        last place. Its outcome still updates the rates."""
        to_show = sequence.settings.preview and not sequence.segments  # the prompt takes long
        if not (sequence.segments or to_show):
            return []  # and nothing may delay the first token
        branch, places = sequence.branch(), list[list[Guess]]()
        drafters = self._first_preview if to_show else self.drafters
        for drafter in drafters:
            drafter.begin(sequence, budget)
        while guesses := (yield from self._at_one_place(drafters, branch, budget)):
            places.append(guesses)
            if not budget.take(self._chance(guesses[0]), to_show=to_show):
                break
            branch.append(Segment("", (guesses[0].token,), b""))
        return places

    def _at_one_place(
        self, drafters: list[Drafter], branch: Sequence, budget: DraftBudget
    ) -> Generator[Need, Logits, list[Guess]]:
        """Empty where the answer most likely ends: no logits are needed after that."""
        guesses, vocabulary = list[Guess](), self.writer.vocabulary
        for drafter in drafters:
            guess = yield from drafter.draft(branch, budget, guesses[0] if guesses else None)
            if guess and guess.token < vocabulary.size:
                guesses = sorted([guess, *guesses], key=self._chance, reverse=True)
        return [] if guesses and guesses[0].token in vocabulary.end_tokens else guesses

    def _chance(self, guess: Guess) -> float:
        return self.writer.acceptance.chance(guess.kinds[0])
