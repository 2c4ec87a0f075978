"""What a model's steps cost on this machine just now, learnt from the steps themselves."""

import math

_RATE = 0.15
_MOST_ERROR = 0.5  # in logarithms: one interrupted step must not count for much
_FIRST_GAIN = 4  # of a long step over single ones, until one has been measured
_LONG_STEP = 8  # tokens; shorter ones are bound by memory, and say little about longer ones


class Pace:
    """Predicts a step's seconds from its number of tokens. Reading the weights and computing
    overlap, and the hypotenuse of their two times fits measured steps well.

    `experts` is the experts' share of the weights, and `used` the share of those that a token uses.
    """

    def __init__(self, experts: float = 0, used: float = 1) -> None:
        self._experts, self._used = experts, used
        self.others = 0  # tokens of other generations that the latest step had to compute
        self.reading_ns = 0  # per token of the latest long step; the fit adapts too slowly
        self.token_seconds = 0.0
        self._weights_seconds = 0.0

    def seconds(self, tokens: int) -> float:
        """0 before the first step."""
        return math.hypot(
            self._weights_seconds * self._weights(tokens), tokens * self.token_seconds
        )

    def record(self, spans: list[int], seconds: float) -> None:
        """`spans`: the tokens of each generation in a step."""
        tokens, seconds = sum(spans), max(seconds, 1e-9)
        self.others = tokens - min(spans)
        if tokens >= _LONG_STEP:
            self.reading_ns = int(seconds * 1e9) // tokens
        if not self.token_seconds:
            self.token_seconds = seconds / math.hypot(_FIRST_GAIN * self._weights(tokens), tokens)
            self._weights_seconds = _FIRST_GAIN * self.token_seconds
        expected = self.seconds(tokens)
        error = _RATE * max(-_MOST_ERROR, min(math.log(seconds / expected), _MOST_ERROR))
        arithmetic = (tokens * self.token_seconds / expected) ** 2
        self.token_seconds *= math.exp(error * arithmetic)
        self._weights_seconds *= math.exp(error * (1 - arithmetic))

    def _weights(self, tokens: int) -> float:
        """How many times one token's weights a step reads. Each token may bring other experts."""
        unread = 1 - self._used
        return (1 - self._experts * unread**tokens) / (1 - self._experts * unread)
