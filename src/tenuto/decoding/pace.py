"""What a model's steps cost on this machine just now, learnt from the steps themselves."""

import math
from bisect import bisect_right
from itertools import pairwise

_RATE = 0.15
_MOST_ERROR = 0.5  # in logarithms: one interrupted step must not count for much
_FIRST_GAIN = 4  # of a long step over single ones, until one has been measured
_LONG_STEP = 8  # tokens; shorter ones are bound by memory, and say little about longer ones
_SIZES = (1, 2, 3, 4, 6, 8, 16, 32, 64)  # that have a correction of their own; the last stays 0
_FADING = 0.9995  # of a correction at each step, so that a size that once was slow is tried again
_FORGETTING = 0.99  # of how often a size has been seen
_KNOWN = 1e-4
_SOON, _SELDOM = 4, 128  # steps with guesses between two without
_SURPRISE = 0.15


class Pace:
    """Predicts a step's seconds from its number of tokens. Reading the weights and computing
    overlap, and the hypotenuse of their two times fits long steps well. Short ones depend on
    the processor, and a few tokens may cost far more than a prompt's suggest. So each has a
    measured correction.

    `experts` is the experts' share of the weights, and `used` the share of those that a token uses.
    """

    def __init__(self, experts: float = 0, used: float = 1) -> None:
        self._experts, self._used = experts, used
        self.others = 0  # tokens of other generations that the latest step had to compute
        self.reading_ns = 0  # per token of the latest long step; the fit adapts too slowly
        self.token_seconds = 0.0
        self._weights_seconds = 0.0
        self._corrections = [0.0] * len(_SIZES)  # logarithms
        self._seen = [0.0] * len(_SIZES)
        self._since_plain, self._plain_every = 0, _SOON

    @property
    def needs_a_plain_step(self) -> bool:
        """If every step had guesses, nobody would know what one without them costs."""
        return self._since_plain >= self._plain_every

    def seconds(self, tokens: int) -> float:
        """0 before the first step."""
        correction = sum(self._corrections[n] * share for n, share in _neighbours(tokens))
        return self._fitted(tokens) * math.exp(correction)

    def record(self, spans: list[int], seconds: float, *, has_guesses: bool = False) -> None:
        """`spans`: the tokens of each generation in a step."""
        tokens, seconds = sum(spans), max(seconds, 1e-9)
        self.others = tokens - min(spans)
        if tokens >= _LONG_STEP:
            self.reading_ns = int(seconds * 1e9) // tokens
        if not self.token_seconds:
            self.token_seconds = seconds / math.hypot(_FIRST_GAIN * self._weights(tokens), tokens)
            self._weights_seconds = _FIRST_GAIN * self.token_seconds
        if tokens < _SIZES[-1]:
            self._correct(tokens, math.log(seconds / self.seconds(tokens)), has_guesses)
        error = _RATE * _limited(math.log(seconds / self.seconds(tokens)))
        arithmetic = (tokens * self.token_seconds / self._fitted(tokens)) ** 2
        self.token_seconds *= math.exp(error * arithmetic)
        self._weights_seconds *= math.exp(error * (1 - arithmetic))
        self._since_plain = self._since_plain + 1 if has_guesses else 0

    def _correct(self, tokens: int, error: float, has_guesses: bool) -> None:
        """A size that has seldom been seen, or not for long, believes most of what it sees.
        One that is unknown lies between its neighbours."""
        self._seen = [_FORGETTING * count for count in self._seen]
        self._corrections = [_FADING * one for one in self._corrections]
        for n, share in _neighbours(tokens):
            self._seen[n] += share
            self._corrections[n] += _limited(error) * share / (1 + self._seen[n])
        self._anchor()
        known = [n for n, count in enumerate(self._seen) if count > _KNOWN] + [len(_SIZES) - 1]
        for low, high in pairwise(known):
            start, rise = self._corrections[low], self._corrections[high] - self._corrections[low]
            for n in range(low + 1, high):
                self._corrections[n] = start + rise * (_SIZES[n] - _SIZES[low]) / (
                    _SIZES[high] - _SIZES[low]
                )
        if self._since_plain and not has_guesses:
            every = self._plain_every // 4 if abs(error) > _SURPRISE else 2 * self._plain_every
            self._plain_every = max(_SOON, min(every, _SELDOM))

    def _anchor(self) -> None:
        """Lets the fit take over the single step's correction. No known size's time changes."""
        before = list(map(self._fitted, _SIZES[:-1]))
        self._weights_seconds *= math.exp(_RATE * self._corrections[0])
        for n, seconds in enumerate(before):
            self._corrections[n] += math.log(seconds / self._fitted(_SIZES[n]))

    def _fitted(self, tokens: int) -> float:
        weights = self._weights_seconds * self._weights(tokens)
        return math.hypot(weights, tokens * self.token_seconds)

    def _weights(self, tokens: int) -> float:
        """How many times one token's weights a step reads. Each token may bring other experts."""
        unread = 1 - self._used
        return (1 - self._experts * unread**tokens) / (1 - self._experts * unread)


def _limited(error: float) -> float:
    return max(-_MOST_ERROR, min(error, _MOST_ERROR))


def _neighbours(tokens: int) -> list[tuple[int, float]]:
    """The places in `_SIZES` between which it lies, and their shares."""
    if (n := bisect_right(_SIZES, tokens) - 1) not in range(len(_SIZES) - 1):
        return []
    share = (tokens - _SIZES[n]) / (_SIZES[n + 1] - _SIZES[n])
    return [(n, 1 - share), (n + 1, share * (n + 2 < len(_SIZES)))]
