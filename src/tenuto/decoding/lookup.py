"""Guesses the next token from what followed the same tokens before, in the prompt or the answer."""

import sys
from array import array
from typing import NamedTuple

LONGEST = 16  # a longer match is no surer

_IMAGE = sys.maxunicode  # stands for each of an image's tokens


class Match(NamedTuple):
    token: int
    length: int  # of the ending that was found


class Lookup:
    """Each token is one character of a string, so that `str.rfind` does the searching."""

    def __init__(self, tokens: list[int]) -> None:
        encoding = f"utf-32-{sys.byteorder[0]}e"
        if min(tokens, default=0) < 0:
            tokens = [_IMAGE if token < 0 else token for token in tokens]
        self._text = array("I", tokens).tobytes().decode(encoding, "surrogatepass")

    def append(self, token: int) -> None:
        self._text += chr(token)

    def match(self) -> Match | None:
        """What followed the longest ending that has been seen before, when it last was."""
        text, found, end = self._text, None, len(self._text) - 1
        for length in range(1, min(LONGEST, end) + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end = start + length
            found = Match(ord(text[end]), length)
        return None if found and found.token == _IMAGE else found
