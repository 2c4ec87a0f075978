"""What the speculative decoder asks of a source of guesses."""

from collections.abc import Generator
from typing import NamedTuple, TypeAlias

from tenuto.core.model import Logits
from tenuto.core.sequence import Sequence
from tenuto.decoding.decoder import Need
from tenuto.decoding.draft_budget import DraftBudget, GuessKind


class Guess(NamedTuple):
    token: int
    kinds: tuple[GuessKind, ...]  # their rates learn from its outcome; the first gives its chance


Guessing: TypeAlias = Generator[Need, Logits, Guess | None]


class Drafter:
    """For one generation. One that needs no model only defines `guess`."""

    previews = False  # it can guess an answer's start, before the writer has read the prompt

    def begin(self, sequence: Sequence, budget: DraftBudget) -> None:
        """A round starts."""

    def guess(self, branch: Sequence) -> Guess | None:
        """The token after `branch`, which is the round's sequence with its guesses so far."""
        return None

    def draft(self, branch: Sequence, budget: DraftBudget, best: Guess | None) -> Guessing:
        """Like `guess`, but it may run a model, if that promises more than the others' `best`."""
        yield from ()
        return self.guess(branch)

    def checked(self, tokens: list[int], logits: Logits, written: Sequence) -> None:
        """The writer's logits after each of the last `tokens`, and what it has made of them."""


def is_greedy(sequence: Sequence) -> bool:
    return sequence.settings.temperature == 0
