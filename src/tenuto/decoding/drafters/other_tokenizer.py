"""Guesses by a smaller model with another tokenizer. It guesses text, and greedily.

It writes until a word is over, and the writer's tokenizer finds a second token in the text, since
only then is the first one sure. What is left over serves the next place.
"""

import math
import re
from itertools import groupby
from typing import NamedTuple

from tenuto.core.errors import EngineError
from tenuto.core.sequence import Sequence
from tenuto.decoding import sampling
from tenuto.decoding.decoder import Need
from tenuto.decoding.draft_budget import DraftBudget
from tenuto.decoding.drafters.costly import Drafting
from tenuto.decoding.drafters.small_model import SmallModel
from tenuto.decoding.model import DecodingModel

_ONE_WORD = re.compile(r" ?[A-Za-z]+")
_MOST_STEPS = 8  # for one of the writer's tokens
_LONGEST_TAIL = 32  # tokens without a space, which are translated again as they grow


class _Drafted(NamedTuple):
    token: int
    data: bytes
    probability: float


class OtherTokenizer(SmallModel):
    def __init__(self, writer: DecodingModel, small: DecodingModel) -> None:
        super().__init__(writer, small)
        vocabulary = small.vocabulary
        self._markers = {token: text for text, token in writer.vocabulary.markers.items()}
        # Its own tokens for the first `_count` of the writer's, and then for those up to `_start`.
        self._lasting = (
            [vocabulary.bos] if vocabulary.wants_bos and vocabulary.bos is not None else []
        )
        self._tail: list[int] = []
        self._count = self._start = 0
        self._drafted: list[_Drafted] = []  # from there on

    def begin(self, sequence: Sequence, budget: DraftBudget) -> None:
        super().begin(sequence, budget)
        tokens = sequence.tokens
        if self._is_wanted and self._count < len(tokens):
            end = len(tokens) - sequence.tentative
            stop = end if self._small.recurrent else self._last_word(tokens[:end])
            self._lasting += self._translated(tokens[self._count : stop])
            self._count, self._start, self._drafted = stop, 0, []

    def _next(self, branch: Sequence, budget: DraftBudget) -> Drafting:
        if not self._is_wanted:
            return None
        small, used = self._small, self._catch_up(branch.tokens)
        for _ in range(_MOST_STEPS):
            ahead = b"".join(one.data for one in self._drafted)[used:].decode(errors="ignore")
            guesses = self._writer.vocabulary.encode_continuation(ahead) if ahead else []
            tokens = [*self._lasting, *self._tail, *(one.token for one in self._drafted)]
            has_ended = self._drafted and not self._drafted[-1].data
            is_whole = guesses[1:] and not _ONE_WORD.fullmatch(ahead)
            if is_whole or has_ended or not 0 < len(tokens) <= small.context:
                break
            tentative, shortlist = len(tokens) - len(self._lasting), self._shortlist.after(tokens)
            row = (yield Need(small.model, tokens, 1, tentative, True, shortlist=shortlist))[0]
            self._spend(budget, small.pace.seconds(1))
            if not sampling.is_sound(row):
                raise EngineError(f"{small.name} computed NaN.")
            data = small.vocabulary.piece(token := int(row.argmax()))
            self._drafted.append(_Drafted(token, data, sampling.probability(row, token)))
        if not guesses:
            return None
        return guesses[0], self._chance(used, used + len(self._writer.vocabulary.piece(guesses[0])))

    def _catch_up(self, tokens: list[int]) -> int:
        """How many of the draft's bytes `tokens` have used. If they leave it, it starts anew."""
        if self._start:
            used = b"".join(map(self._writer.vocabulary.piece, tokens[self._start :]))
            if b"".join(one.data for one in self._drafted).startswith(used):
                return len(used)
        self._tail = self._translated(tokens[self._count :])
        self._start, self._drafted = len(tokens), []
        return 0

    def _chance(self, start: int, stop: int) -> float:
        """Of those bytes of the draft."""
        chances, at = [], 0
        for one in self._drafted:
            chances += [one.probability] * (start <= at < stop and bool(one.data))
            at += len(one.data)
        return math.prod(chances)

    def _last_word(self, tokens: list[int]) -> int:
        """Where both tokenizers surely start a token."""
        piece, first = self._writer.vocabulary.piece, max(self._count, len(tokens) - _LONGEST_TAIL)
        for at in range(len(tokens) - 1, first, -1):
            if min(tokens[at - 1 : at + 1]) < 0 or tokens[at - 1] in self._markers:
                return at
            if piece(tokens[at]).startswith(b" ") and not piece(tokens[at - 1])[-1:].isspace():
                return at
        return first

    def _translated(self, tokens: list[int]) -> list[int]:
        """A marker that it lacks is spelled out, and images are left out."""
        theirs, own, found = self._writer.vocabulary, self._small.vocabulary, list[int]()
        for is_marker, run in groupby((t for t in tokens if t >= 0), self._markers.__contains__):
            if is_marker:
                for text in (
                    self._markers[token]
                    for token in run
                    if token != theirs.bos or not theirs.wants_bos
                ):
                    found += (
                        [own.markers[text]]
                        if text in own.markers
                        else own.encode_continuation(text)
                    )
            else:
                data = b"".join(map(theirs.piece, run))
                found += own.encode_continuation(data.decode(errors="ignore"))
        return found
