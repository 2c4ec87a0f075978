"""Gives each prompt to every condition in turn, for as long as time allows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter

from tenuto.core import checks
from tenuto.core.errors import ContextOverflowError, SettingsError, TemplateError
from tenuto.core.events import Notice, Progress, Report
from tenuto.core.settings import Settings
from tenuto.diagnose.calibration.findings import Findings
from tenuto.diagnose.calibration.pair import Pair, Task
from tenuto.diagnose.calibration.prompts import Problem
from tenuto.diagnose.calibration.rows import Condition, Row, Run, conditions

_AIMED_PROMPTS = 5  # the answers are kept short enough for this many prompts to fit the time
_PROMPT_COST = 10  # of all conditions and their judging, in answers of the large model alone
_SHORTEST, _LONGEST = 32, 256
_WHOLE_ANSWER = 512  # tokens; an answer that is cut off cannot be marked right or wrong


@dataclass(frozen=True, slots=True)
class ExperimentOptions:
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
        """The max_tokens of an answer, if there is time for `affordable` tokens in each."""
        if self.max_tokens or any(prompt.answer for prompt in self.prompts):
            return self.max_tokens or _WHOLE_ANSWER
        return int(max(_SHORTEST, min(affordable, _LONGEST)))

    def tasks(self, max_tokens: int) -> list[Task]:
        """The tasks. Too few prompts are repeated, and then marked only the first time."""
        prompts = list(self.prompts)
        while len(prompts) < _AIMED_PROMPTS:
            prompts += [replace(prompt, answer=None) for prompt in self.prompts]
        return [Task(one, max_tokens, self.temperature, seed) for seed, one in enumerate(prompts)]


class Experiment:
    def __init__(self, pair: Pair, options: ExperimentOptions, report: Report) -> None:
        self._max_tokens = 0
        self._pair, self._options, self._report = pair, options, report
        self._conditions: list[Condition] = []
        self._passes: list[dict[str, Run]] = []  # for each prompt, by the condition's name

    def measure(self, least_quality: float) -> Findings:
        """Measures until the time is up. Ctrl-C ends it early and keeps the results."""
        pair, seconds, interrupted = self._pair, self._options.seconds, False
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
        setup = (pair.large, pair.small, pair.threads, self._max_tokens, self._options.temperature)
        return Findings(*setup, least_quality, interrupted, self._rows())

    def _rows(self) -> list[Row]:
        """Leaves out a prompt that not all conditions answered, unless it is the only one."""
        passes = [runs for runs in self._passes if len(runs) == len(self._passes[0])]
        measured = [one for one in self._conditions if one.name in passes[0]]
        return [Row(one, [runs[one.name] for runs in passes]) for one in measured]

    def _work(self, deadline: float) -> None:
        pair, options = self._pair, self._options
        token_seconds = max(pair.warm_up(deadline), 1e-9)
        affordable = options.seconds / (_AIMED_PROMPTS * _PROMPT_COST * token_seconds)
        self._max_tokens = options.length(affordable)
        self._conditions = conditions(
            pair.large,
            pair.small,
            tokenizers_differ=pair.tokenizers_differ,
            unchecked=affordable > 1.2 * self._max_tokens,
        )
        tasks, refusal = options.tasks(self._max_tokens), None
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

    def _pass(self, task: Task, deadline: float) -> None:
        """Runs all conditions on a task. The first rotates, so that drift favours none."""
        first, runs = len(self._passes) % len(self._conditions), dict[str, Run]()
        self._passes.append(runs)
        for condition in self._conditions[first:] + self._conditions[:first]:
            runs[condition.name] = self._pair.run(condition, task, deadline)
