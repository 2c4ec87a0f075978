"""Guesses the next token from what followed the same tokens before, in the prompt or the answer."""

import sys
from array import array
from typing import NamedTuple

from tenuto.core.sequence import Sequence
from tenuto.decoding.draft_budget import DraftBudget, GuessKind
from tenuto.decoding.drafters.drafter import Drafter, Guess, is_greedy

LONGEST = 16  # a longer match is no surer

_NO_TEXT = sys.maxunicode  # stands for each of an image's tokens


class Repeat(NamedTuple):
    token: int
    length: int  # of the ending that was found


class Lookup(Drafter):
    def __init__(self) -> None:
        self._text = ""
        self._committed = 0  # of its characters

    def begin(self, sequence: Sequence, budget: DraftBudget) -> None:
        kept = min(self._committed, len(self._text))
        self._text = self._text[:kept] + as_text(sequence.tokens[kept:])
        self._committed = len(sequence.tokens) - sequence.tentative

    def guess(self, branch: Sequence) -> Guess | None:
        text = self._text_of(branch)
        return as_guess(find(text, text), "lookup", branch)

    def _text_of(self, branch: Sequence) -> str:
        self._text += as_text(branch.tokens[len(self._text) :])
        return self._text


def as_text(tokens: list[int]) -> str:
    """Each token is one character, so that `str.rfind` does the searching."""
    if min(tokens, default=0) < 0:
        tokens = [_NO_TEXT if token < 0 else token for token in tokens]
    return array("I", tokens).tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")


def find(latest: str, text: str) -> Repeat | None:
    """What followed the longest ending of `latest` that is in `text`, when it last was."""
    found, end = None, len(text) - 1
    for length in range(1, min(LONGEST, len(latest), end) + 1):
        if (start := text.rfind(latest[-length:], 0, end)) < 0:
            break
        end = start + length
        found = Repeat(ord(text[end]), length)
    return None if found and found.token == _NO_TEXT else found


def as_guess(match: Repeat | None, source: str, sequence: Sequence) -> Guess | None:
    if not match:
        return None
    kind = GuessKind((source, is_greedy(sequence), match.length), match.length / (match.length + 3))
    return Guess(match.token, (kind,))
