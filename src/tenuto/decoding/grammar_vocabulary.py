"""A vocabulary as grammars use it, and the bound on digits that JSON's own grammar lacks."""

import re
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tenuto.core.errors import SettingsError
from tenuto.core.matcher import SPECIAL, TokenIndex
from tenuto.core.vocabulary import Vocabulary

Allowed: TypeAlias = NDArray[np.bool_]  # for each token

MAX_NUMBER_DIGITS = 21  # before a number's point, and after it; any 64-bit integer has fewer
MAX_EXPONENT_DIGITS = 3
MAX_STRING_DIGITS = 128

_LAST_DIGITS = re.compile(rb"(?:(?P<exponent>[eE][-+]?)|(?P<point>\.)|(?<![0-9]))(?P<run>[0-9]+)\Z")


class GrammarVocabulary:
    """It takes about a second to make for a large vocabulary. Any thread may then use it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.end_tokens:
            raise SettingsError("This model has no end token, so it cannot follow a schema.")
        special = {*vocabulary.markers.values(), *vocabulary.end_tokens}
        pieces = [
            SPECIAL + b"<[%d]>" % token
            if token in special or SPECIAL in piece or not piece
            else piece
            for token, piece in enumerate(map(vocabulary.piece, range(vocabulary.size)))
        ]
        self.text = vocabulary.piece
        self.encode = _Encoder(vocabulary, pieces)
        self.tokenizer = TokenIndex(pieces, vocabulary.end_tokens, self.encode)
        self._digits = np.array([piece[:1].isdigit() for piece in pieces])
        self._zeros = np.array([piece[:1] == b"0" for piece in pieces])
        self._quote = self.encode(b'"')
        self._after_number = [*self.encode(b"\n"), *vocabulary.end_tokens]

    def without_endless_digits(self, allowed: Allowed, answer: list[int]) -> Allowed:
        """A model that has written 100000 tends to go on so, until the context is full."""
        if not (answer and (found := _LAST_DIGITS.search(self._digits_and_before(answer)))):
            return allowed
        run = found["run"]
        if len(run) >= MAX_STRING_DIGITS:
            barred = self._digits
        elif allowed[self._quote].any():  # in a string that may end here
            barred = None
        elif allowed[self._after_number].any():  # in a number that may
            most = MAX_EXPONENT_DIGITS if found["exponent"] else MAX_NUMBER_DIGITS
            barred = self._digits if len(run) >= most else None
        else:  # 0.000... must come to another digit, if the schema wants more than 0
            barred = self._zeros if found["point"] and run == b"0" * MAX_NUMBER_DIGITS else None
        return allowed if barred is None or not (rest := allowed & ~barred).any() else rest

    def _digits_and_before(self, answer: list[int]) -> bytes:
        start = len(answer) - 1
        while start and len(answer) - start <= MAX_STRING_DIGITS and self._digits[answer[start]]:
            start -= 1
        return b"".join(map(self.text, answer[max(0, start - 1) :]))


class _Encoder:
    """Gives text the tokens that the model knows it by, or else one for each byte."""

    def __init__(self, vocabulary: Vocabulary, pieces: list[bytes]) -> None:
        self._vocabulary, self._pieces = vocabulary, pieces
        self._bytes = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        tokens = self._vocabulary.encode_continuation(data.decode(errors="replace"))
        if b"".join(self._pieces[token] for token in tokens) == data:
            return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]  # it was normalized
