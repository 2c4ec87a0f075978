"""The rows of the table: the ways in which a pair can answer, and the figures of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from statistics import fmean, geometric_mean, stdev
from typing import NamedTuple, Self

from tenuto.core.events import Logprob
from tenuto.core.team import PLAUSIBILITY, Team

_PLAUSIBILITIES = (PLAUSIBILITY, 0.1, 0.02)
# Student's t that is exceeded one time in ten, for 2 values, 3 and so on up to 11 or more.
_T = (3.08, 1.89, 1.64, 1.53, 1.48, 1.44, 1.41, 1.40, 1.38, 1.37)
_Z = 1.96


class Kind(StrEnum):
    LARGE = auto()
    LOOKUP = auto()
    DRAFT = auto()
    CASCADE = auto()
    SMALL = auto()


@dataclass(frozen=True, slots=True)
class Condition:
    """Each is a team, so what was measured is what is written."""

    name: str
    kind: Kind
    team: Team


def conditions(
    large: str, small: str, *, tokenizers_differ: bool, unchecked: bool
) -> list[Condition]:
    """The conditions to measure, from the large model alone to the small model alone. With
    different tokenizers, neither model can check the other's tokens."""
    found = [
        Condition("large alone", Kind.LARGE, Team(large, draft="off")),
        Condition("lookup", Kind.LOOKUP, Team(large, draft="ngram")),
        Condition("draft", Kind.DRAFT, Team(large, draft=small)),
    ]
    if not tokenizers_differ:
        for value in _PLAUSIBILITIES:
            team = Team([small, large], plausibility=value)
            found.append(Condition(f"cascade, plausibility {value:g}", Kind.CASCADE, team))
    for value in (0.8, 0.5) if tokenizers_differ else (0.8,) if unchecked else ():
        team = Team([small, large], threshold=value, plausibility=0)
        found.append(Condition(f"unchecked, threshold {value:g}", Kind.CASCADE, team))
    alone = Team([small, large], threshold=0, draft="off")
    return [*found, Condition("small alone", Kind.SMALL, alone)]


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Score:
    """Sums over the tokens of a text."""

    tokens: int
    first_choices: int
    logprob: float
    regret: float  # by how much the first choices' log-probabilities were higher

    @classmethod
    def of(cls, logprobs: Sequence[Logprob]) -> Self:
        regrets = [one.top[0].logprob - one.logprob for one in logprobs]
        logprob = sum(one.logprob for one in logprobs)
        return cls(len(regrets), regrets.count(0), logprob, sum(regrets))


@dataclass(frozen=True, slots=True)
class Run:
    """One answer."""

    tokens_per_second: float
    small_share: float
    score: Score  # given by the large model
    right: bool | None = None  # None if the prompt has no expected answer
    cut: bool = False  # it ended at max_tokens


@dataclass(frozen=True, slots=True)
class Row:
    """One condition's runs: one for each prompt, in the same order in every row."""

    condition: Condition
    runs: Sequence[Run]

    @property
    def tokens_per_second(self) -> float:
        return geometric_mean(run.tokens_per_second for run in self.runs)

    @property
    def small_share(self) -> float:
        return self._per_token(sum(run.small_share * run.score.tokens for run in self.runs))

    @property
    def first_choice(self) -> float:
        return self._per_token(sum(run.score.first_choices for run in self.runs))

    @property
    def perplexity(self) -> float:
        return math.exp(-self._per_token(sum(run.score.logprob for run in self.runs)))

    @property
    def marks(self) -> list[bool]:
        return [run.right for run in self.runs if run.right is not None]

    def quality(self, baseline: "Row") -> float:
        """Relative to `baseline`, by regret: perplexity would reward a repetitive text."""
        return math.exp(baseline._regret - self._regret)

    def speedup(self, other: "Row") -> Estimate:
        """The speed ratio to `other`, paired prompt by prompt, with an 80% interval."""
        pairs = zip(self.runs, other.runs, strict=True)
        logs = [math.log(own.tokens_per_second / its.tokens_per_second) for own, its in pairs]
        return Estimate(*map(math.exp, _mean(logs)))

    def is_less_often_right(self, other: "Row") -> bool:
        """Whether it has fewer right answers than `other`, beyond chance."""
        gains = [own - its for own, its in zip(self.marks, other.marks, strict=True)]
        return bool(gains) and _mean(gains).high < 0

    @property
    def _regret(self) -> float:
        return self._per_token(sum(run.score.regret for run in self.runs))

    def _per_token(self, total: float) -> float:
        return total / max(1, sum(run.score.tokens for run in self.runs))


def share(marks: Sequence[bool]) -> Estimate:
    """The share of right answers, with Wilson's 95% interval."""
    right, count = sum(marks), len(marks)
    middle, weight = right + _Z**2 / 2, count + _Z**2
    reach = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return Estimate(
        right / count, max(0, middle - reach) / weight, min(1, (middle + reach) / weight)
    )


def _mean(values: Sequence[float]) -> Estimate:
    mean, count = fmean(values), len(values)
    reach = _T[: count - 1][-1] * stdev(values) / math.sqrt(count) if count > 1 else math.inf
    return Estimate(mean, mean - reach, mean + reach)
