"""From single answers to the figures of the table, and how far those can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, stdev
from typing import NamedTuple

from tenuto.diagnose.calibration.conditions import Condition
from tenuto.diagnose.calibration.judge import Judgement

# Student's t that is exceeded one time in ten, for 2 values, 3 and so on up to 11 or more.
_T = (3.08, 1.89, 1.64, 1.53, 1.48, 1.44, 1.41, 1.40, 1.38, 1.37)
_Z = 1.96


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Run:
    """One answer."""

    tokens_per_second: float
    small_share: float
    judgement: Judgement  # the large model's
    right: bool | None = None  # if an answer was expected
    cut: bool = False  # at the most tokens allowed


@dataclass(frozen=True, slots=True)
class Row:
    """All rows have one run for each prompt, in the same order."""

    condition: Condition
    runs: Sequence[Run]

    @property
    def tokens_per_second(self) -> float:
        return geometric_mean(run.tokens_per_second for run in self.runs)

    @property
    def small_share(self) -> float:
        return self._per_token(sum(run.small_share * run.judgement.tokens for run in self.runs))

    @property
    def first_choice(self) -> float:
        return self._per_token(sum(run.judgement.first_choices for run in self.runs))

    @property
    def perplexity(self) -> float:
        return math.exp(-self._per_token(sum(run.judgement.logprob for run in self.runs)))

    @property
    def marks(self) -> list[bool]:
        return [run.right for run in self.runs if run.right is not None]

    def quality(self, baseline: "Row") -> float:
        """Not by perplexity, which rewards a text that repeats itself or says the obvious."""
        return math.exp(baseline._regret - self._regret)

    def speedup(self, other: "Row") -> Estimate:
        """Prompt by prompt, with an 80% interval."""
        pairs = zip(self.runs, other.runs, strict=True)
        logs = [math.log(own.tokens_per_second / its.tokens_per_second) for own, its in pairs]
        return Estimate(*map(math.exp, _mean(logs)))

    def is_less_often_right(self, other: "Row") -> bool:
        """By more than chance would explain."""
        gains = [own - its for own, its in zip(self.marks, other.marks, strict=True)]
        return bool(gains) and _mean(gains).high < 0

    @property
    def _regret(self) -> float:
        return self._per_token(sum(run.judgement.regret for run in self.runs))

    def _per_token(self, total: float) -> float:
        return total / max(1, sum(run.judgement.tokens for run in self.runs))


def share(marks: Sequence[bool]) -> Estimate:
    """With Wilson's 95% interval."""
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
