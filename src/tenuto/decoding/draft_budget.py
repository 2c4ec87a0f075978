"""How many draft tokens are worth checking. None of this decides a token, so it may use timings."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tenuto.decoding.pace import Pace

MAX_GUESSES = 24
SHOWN_CHANCE = 0.4  # below this, a guess is left out of the preview

_WINDOW = 32  # how many recent guesses of a kind its acceptance rate averages over
_PRIOR_WEIGHT = 6
_MARGIN = 1.2  # a guess must be worth more than it costs, since both are estimates
_WHOLE_WORDS = re.compile(rb".*\S(?=\s)", re.DOTALL)


class GuessKind(NamedTuple):
    """A class of guesses with one acceptance rate. `prior` is the rate before any is checked."""

    key: Hashable
    prior: float


class AcceptanceRates:
    """A moving average of how often each kind of guess was accepted."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[float, float]] = {}  # a rate, and its sample count

    def chance(self, kind: GuessKind) -> float:
        return self._known.get(kind.key, (kind.prior,))[0]

    def learn(self, kind: GuessKind, outcome: float, weight: float = 1) -> None:
        chance, count = self._known.get(kind.key, (kind.prior, _PRIOR_WEIGHT))
        count = min(count + weight, _WINDOW)
        self._known[kind.key] = chance + (outcome - chance) * weight / count, count


def by_confidence(source: Hashable, confidence: float) -> GuessKind:
    tenth = min(int(confidence * 10), 9)
    return GuessKind((source, tenth), (tenth + 0.7) / 10)


class DraftBudget:
    """Decides which guesses one round checks. It takes a guess if that raises the tokens per
    second of all generations in the step together. A fuller step has less to gain."""

    def __init__(self, pace: Pace, most: int, going_back: float = 0) -> None:
        """`going_back` is what a wrong guess costs beyond its check, in single steps."""
        self.reaches: list[float] = []  # for each guess, the chance that all up to it are accepted
        self._pace, self._going_back = pace, going_back
        self._most = 0 if pace.needs_a_plain_step else min(most, MAX_GUESSES)
        self._step_tokens = pace.others + 1
        self._expected_tokens = float(self._step_tokens)
        self._spent_seconds = 0.0

    def profit(self, chance: float, seconds: float = 0) -> float:
        """The expected seconds saved by one more guess, which takes `seconds` to make."""
        if len(self.reaches) >= self._most:
            return 0
        step_seconds = self._pace.seconds(self._step_tokens)
        alone = self._pace.others + 1
        token_seconds = min(  # what a token is worth: never more than without any guess
            (step_seconds + self._spent_seconds) / self._expected_tokens,
            self._pace.seconds(alone) / alone,
        )
        checking_seconds = self._pace.seconds(self._step_tokens + 1) - step_seconds
        going_back_seconds = self._reach(1 - chance) * self._going_back * self._pace.seconds(1)
        cost = checking_seconds + seconds + going_back_seconds
        return self._reach(chance) * token_seconds - _MARGIN * cost

    def spend(self, seconds: float) -> None:
        self._spent_seconds += seconds

    def take(self, chance: float, seconds: float = 0, *, to_show: bool = False) -> bool:
        """Takes the guess if it saves time, or with `to_show`, if it is fit for the preview."""
        reach = self._reach(chance)
        shown = to_show and reach >= SHOWN_CHANCE and len(self.reaches) < self._most
        if taken := shown or self.profit(chance, seconds) > 0:
            self.reaches.append(reach)
            self._expected_tokens += reach
            self._step_tokens += 1
        return taken

    def preview(self, pieces: Sequence[bytes]) -> bytes:
        """The whole words among those of the guesses that are likely enough."""
        count = sum(reach >= SHOWN_CHANCE for reach in self.reaches)
        words = _WHOLE_WORDS.match(b"".join(pieces[:count]) + b"".join(pieces[count:])[:1])
        return words[0] if words else b""

    def _reach(self, chance: float) -> float:
        return chance * (self.reaches[-1] if self.reaches else 1)
