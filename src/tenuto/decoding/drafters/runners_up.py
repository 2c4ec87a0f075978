"""Guesses from logits that were computed anyway: what the writer found likeliest after a token,
even where that token was a wrong guess, or sampling then chose another."""

from tenuto.core.model import Logits
from tenuto.core.sequence import Sequence
from tenuto.decoding.draft_budget import GuessKind
from tenuto.decoding.drafters.drafter import Drafter, Guess, is_greedy

_LENGTHS = (3, 2, 1)


class RunnersUp(Drafter):
    """It learns only from its own generation."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}

    def guess(self, branch: Sequence) -> Guess | None:
        for length in _LENGTHS:
            if (token := self._after.get(tuple(branch.tokens[-length:]))) is not None:
                kind = GuessKind(("runner-up", is_greedy(branch), length), length / (length + 6))
                return Guess(token, (kind,))
        return None

    def checked(self, tokens: list[int], logits: Logits, written: Sequence) -> None:
        for end, row in enumerate(logits, len(tokens) - len(logits) + 1):
            endings = (tuple(tokens[max(0, end - length) : end]) for length in _LENGTHS)
            self._after |= dict.fromkeys(endings, int(row.argmax()))
