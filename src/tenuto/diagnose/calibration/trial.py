"""Gives each prompt to every condition in turn, for as long as time allows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter

from tenuto.core import checks
from tenuto.core.errors import ContextOverflowError, SettingsError, TemplateError
from tenuto.core.events import Notice, Progress, Report
from tenuto.core.settings import Settings
from tenuto.diagnose.calibration.conditions import Condition, conditions
from tenuto.diagnose.calibration.findings import Findings
from tenuto.diagnose.calibration.pair import Assignment, Pair
from tenuto.diagnose.calibration.prompts import Problem
from tenuto.diagnose.calibration.rows import Row, Run

_AIMED_PROMPTS = 5  # answers are as long as lets this many fit; fewer prompts are repeated
_PROMPT_COST = 10  # of all conditions and their judging, in answers of the large model alone
_SHORTEST, _LONGEST = 32, 256
_WHOLE_ANSWER = 512  # a cut one could not be marked


@dataclass(frozen=True, slots=True)
class Schedule:
    prompts: Sequence[Problem]
    seconds: float
    max_tokens: int | None = None
    temperature: float = 0

    def __post_init__(self) -> None:
        checks.number("--seconds", self.seconds, 1, 1e6)
        if self.max_tokens is not None:
            checks.integer("--max-tokens", self.max_tokens, 1)
        Settings(temperature=self.temperature)

    def length(self, affordable: float) -> int:
        """Of an answer, if there is time for `affordable` tokens in each."""
        if self.max_tokens or any(prompt.answer for prompt in self.prompts):
            return self.max_tokens or _WHOLE_ANSWER
        return int(max(_SHORTEST, min(affordable, _LONGEST)))

    def tasks(self, max_tokens: int) -> list[Assignment]:
        """A prompt's answer is marked only the first time."""
        prompts = list(self.prompts)
        while len(prompts) < _AIMED_PROMPTS:
            prompts += [replace(prompt, answer=None) for prompt in self.prompts]
        return [
            Assignment(one, max_tokens, self.temperature, seed) for seed, one in enumerate(prompts)
        ]


class Trial:
    def __init__(self, pair: Pair, plan: Schedule, report: Report) -> None:
        self._max_tokens = 0
        self._pair, self._plan, self._report = pair, plan, report
        self._conditions: list[Condition] = []
        self._passes: list[dict[str, Run]] = []  # for each prompt, by the condition's name

    def measure(self, least_quality: float) -> Findings:
        """Ctrl-C only ends it early."""
        pair, seconds, interrupted = self._pair, self._plan.seconds, False
        self._report(Notice(f"Measuring for up to {seconds:g} s. Ctrl-C ends it early."))
        try:
            with suppress(TimeoutError):
                self._work(perf_counter() + seconds)
        except KeyboardInterrupt:
            interrupted = True
            if not any(self._passes):
                raise
        if not any(self._passes):
            raise SettingsError(
                f"No answer was finished in {seconds:g} s. Allow more --seconds, or fewer "
                "--max-tokens."
            )
        setup = (pair.large, pair.small, pair.threads, self._max_tokens, self._plan.temperature)
        return Findings(*setup, least_quality, interrupted, self._rows())

    def _rows(self) -> list[Row]:
        """A prompt that some condition lacks would skew the ratios, unless it is the only one."""
        passes = [runs for runs in self._passes if len(runs) == len(self._passes[0])]
        measured = [one for one in self._conditions if one.name in passes[0]]
        return [Row(one, [runs[one.name] for runs in passes]) for one in measured]

    def _work(self, deadline: float) -> None:
        pair, plan = self._pair, self._plan
        token_seconds = max(pair.warm_up(deadline), 1e-9)
        affordable = plan.seconds / (_AIMED_PROMPTS * _PROMPT_COST * token_seconds)
        self._max_tokens = plan.length(affordable)
        self._conditions = conditions(
            pair.large,
            pair.small,
            foreign=pair.foreign,
            unchecked=affordable > 1.2 * self._max_tokens,
        )
        tasks, refusal = plan.tasks(self._max_tokens), None
        for number, task in enumerate(tasks, 1):
            step = (
                f"Prompt {number} of {len(tasks)}, {max(0, deadline - perf_counter()):.0f} s left"
            )
            self._report(Progress(step, 0, None))
            try:
                self._pass(task, deadline)
            except (ContextOverflowError, TemplateError) as error:
                self._passes.pop()
                self._report(Notice(f"Leaving out a prompt. {error}"))
                refusal = error
            finally:
                self._report(Progress(step, 0, 0))
        if refusal and not self._passes:
            raise refusal

    def _pass(self, task: Assignment, deadline: float) -> None:
        """Each starts with another condition, so that a drift in speed favours none."""
        first, runs = len(self._passes) % len(self._conditions), dict[str, Run]()
        self._passes.append(runs)
        for condition in self._conditions[first:] + self._conditions[:first]:
            runs[condition.name] = self._pair.run(condition, task, deadline)
