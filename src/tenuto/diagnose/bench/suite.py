"""What is measured, and how runs become figures.

Every round runs each runner once, and the order turns round. A ratio is the median of the
rounds' ratios, so a machine that slows down for a while affects both sides alike. Stock runs with
flash attention on and off, and each row takes the better.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median
from subprocess import DEVNULL, PIPE, Popen
from time import perf_counter
from typing import Any

from tenuto.core.errors import EngineError, MemoryLimitError, SettingsError
from tenuto.core.events import Notice, Report
from tenuto.core.options import LoadOptions
from tenuto.core.units import format_bytes
from tenuto.diagnose.bench.process import Process
from tenuto.diagnose.bench.runners import (
    PERPLEXITY_WINDOW,
    SHORT_PROMPT,
    ApiRunner,
    DecodeRunner,
    Sample,
)
from tenuto.formats.header import read_header
from tenuto.hardware.cpu import processor_name
from tenuto.hardware.memory import available_bytes
from tenuto.hosting.trials import try_out
from tenuto.memory import planner
from tenuto.memory.placement import Placement
from tenuto.memory.profile import Profile
from tenuto.store import ModelEntry


@dataclass(frozen=True, slots=True)
class Workload:
    rounds: int
    prompt: int  # tokens; here and below, 0 leaves the row out
    generate: int
    depth: int
    stock: bool
    text: str | None = None  # for perplexity
    windows: int | None = None

    @property
    def context(self) -> int:
        """The smallest context that fits the workload, since stock pays for unused cells."""
        longest = max(self.prompt, max(self.depth, SHORT_PROMPT) + self.generate + 8) + 1
        return max(longest, PERPLEXITY_WINDOW if self.text else 0)


@dataclass(frozen=True, slots=True)
class Comparison:
    """`ratio` is Tenuto's figure over stock's, and `spread` its least and greatest in any round."""

    name: str
    unit: str
    tenuto: float
    stock: float | None = None
    ratio: float | None = None
    spread: tuple[float, float] | None = None


class Suite:
    """The runners are loaded side by side: up to three copies of the model."""

    def __init__(
        self, entry: ModelEntry, options: LoadOptions, work: Workload, report: Report
    ) -> None:
        self._path, self._user_options, self._work, self._report = entry.path, options, work, report
        context = options.context or work.context
        if context < work.context:
            raise SettingsError(f"This benchmark needs a --context of at least {work.context}.")
        header = read_header(entry.path)
        options = replace(options, context=context)
        profile, machine = try_out(header, options, report)
        planner.plan(profile, machine, options).checked()
        self._placement = profile.placement
        self._options = _pinned(options, profile, options.threads or machine.threads)
        if work.stock and options.rpc:
            raise SettingsError("A worker serves one process at a time. Add --no-stock.")
        needed_bytes = (1 + len(self._variants())) * header.size_bytes
        if work.stock and needed_bytes > available_bytes():
            raise MemoryLimitError(
                f"Comparing with stock needs {format_bytes(needed_bytes)} of free memory. "
                "Add --no-stock, or choose a smaller model."
            )
        self.setup = {
            "model": entry.name,
            "quantization": header.quantization,
            "processor": processor_name(),
            "threads": self._options.threads,
            "kernels": profile.placement.instruction_set or "stock",
            **({"placement": profile.split.description} if profile.split.devices else {}),
            "rounds": work.rounds,
        }

    def rows(self) -> Iterator[Comparison]:
        with ExitStack() as stack:
            theirs = Placement(layout=self._placement.layout)
            stock = [stack.enter_context(self._bare(theirs, on)) for on in self._variants()]
            with Process(partial(ApiRunner, self._path, self._options)) as api:
                yield from self._through_the_api([api, *stock])
            with self._bare(self._placement, flash_attention=True) as bare:
                yield from self._steps([bare, *stock])
                if self._work.text is not None:
                    yield self._perplexity(self._work.text, [bare, *stock[:1]])
        yield from self._starts()

    def _variants(self) -> tuple[bool, ...]:
        if not self._work.stock:
            return ()
        return (True, False) if self._options.cache_type == "f16" else (True,)

    def _bare(self, placement: Placement, flash_attention: bool) -> Process:
        return Process(partial(DecodeRunner, self._path, self._options, placement, flash_attention))

    def _through_the_api(self, runners: list[Process]) -> Iterator[Comparison]:
        work = self._work
        for runner in runners:
            runner("generate", SHORT_PROMPT, 4)  # the first steps touch their memory
        name = f"First token, prompt of {SHORT_PROMPT}"
        runs = self._alternate(name, runners, "prompt", SHORT_PROMPT)
        yield summarize(name, "ms", runs, lambda sample: sample.seconds * 1000, min)
        if work.prompt:
            yield self._speed(f"Prompt of {work.prompt}", runners, "prompt", work.prompt)
        if work.generate:
            runs = self._alternate("Generation", runners, "generate", SHORT_PROMPT, work.generate)
            yield summarize("Generation", "tokens/s", runs, _per_second, max)
            yield summarize("CPU time per token", "ms", runs, _cpu_ms_per_token, min)
        if work.generate and work.depth:
            name = f"Generation at depth {work.depth}"
            yield self._speed(name, runners, "generate", work.depth, work.generate)
        peaks = [[runner("peak_bytes")] for runner in runners]
        yield summarize("Peak memory", "MB", peaks, lambda size_bytes: size_bytes / 1e6, min)

    def _steps(self, runners: list[Process]) -> Iterator[Comparison]:
        for size in (4, 8) if self._work.generate else ():
            count = math.ceil(self._work.generate / size)
            yield self._speed(
                f"Steps of {size} tokens", runners, "steps", SHORT_PROMPT, size, count
            )

    def _perplexity(self, text: str, runners: list[Process]) -> Comparison:
        tokens = runners[0]("tokenize", text)
        starts = range(0, len(tokens) - PERPLEXITY_WINDOW + 1, PERPLEXITY_WINDOW)
        windows = [tokens[at : at + PERPLEXITY_WINDOW] for at in starts][: self._work.windows]
        if not windows:
            raise SettingsError(
                f"The text has {len(tokens)} tokens. Give one of at least {PERPLEXITY_WINDOW}."
            )
        losses = []
        for number, window in enumerate(windows, 1):
            self._report(Notice(f"Perplexity: window {number} of {len(windows)}"))
            losses.append([runner("loss", window) for runner in runners])
        means = [[fmean(of_one)] for of_one in zip(*losses, strict=True)]
        return summarize(f"Perplexity, {len(windows)} windows", "", means, math.exp, min)

    def _starts(self) -> Iterator[Comparison]:
        """Times new processes, with the user's own options and the model's file already cached."""
        self._report(Notice("Measuring: starts"))
        rounds = range(self._work.rounds + 1)  # the first tries the model out, and does not count
        yield Comparison(
            "tenuto --help", "s", median([_time_to_output(["--help"]) for _ in rounds][1:])
        )

        run = ["run", str(self._path), "Hello", "--max-tokens=1", *_flags(self._user_options)]
        commands = [run, *[[*run, "--kernels=stock"]] * self._work.stock]
        times = [[_time_to_output(command) for command in commands] for _ in rounds][1:]
        runs = [list(of_one) for of_one in zip(*times, strict=True)]
        yield summarize("Start to first token", "s", runs, float, min)

    def _speed(self, name: str, runners: list[Process], *call: Any) -> Comparison:
        return summarize(name, "tokens/s", self._alternate(name, runners, *call), _per_second, max)

    def _alternate(self, name: str, runners: list[Process], *call: Any) -> list[list[Sample]]:
        self._report(Notice(f"Measuring: {name}"))
        runs: dict[Process, list[Sample]] = {runner: [] for runner in runners}
        for number in range(self._work.rounds):
            for runner in runners[:: -1 if number % 2 else 1]:
                runs[runner].append(runner(*call))
        return list(runs.values())


def _pinned(options: LoadOptions, profile: Profile, threads: int) -> LoadOptions:
    """Fixes the threads and placement, which the other runners' memory must not change."""
    if not profile.split.devices:
        return replace(options, threads=threads, gpu_layers=0)
    layers, cpu_moe = profile.placement.layer_counts.total(), profile.split.cpu_experts
    return replace(options, threads=threads, gpu_layers=layers, cpu_moe=cpu_moe)


def _flags(options: LoadOptions) -> Iterator[str]:
    for name, value in vars(options).items():
        if name == "cpu_moe" and value is not None:
            yield "--cpu-moe" if value is True else f"--n-cpu-moe={value:d}"
        elif value not in (None, ()):
            text = ",".join(map(str, value)) if isinstance(value, tuple) else value
            yield f"--{name.replace('_', '-')}={text}"


def summarize(
    name: str,
    unit: str,
    runs: list[list[Any]],
    figure: Callable[[Any], float],
    best: Callable[..., list[float]],
) -> Comparison:
    """`runs` has the rounds of Tenuto, and then those of each stock variant."""
    ours, *variants = [[figure(run) for run in rounds] for rounds in runs]
    if not variants:
        return Comparison(name, unit, median(ours))
    stock = best(variants, key=median)
    ratios = [a / b for a, b in zip(ours, stock, strict=True)]
    spread = (min(ratios), max(ratios)) if len(ratios) > 1 else None
    return Comparison(name, unit, median(ours), median(stock), median(ratios), spread)


def _per_second(sample: Sample) -> float:
    return sample.tokens / sample.seconds


def _cpu_ms_per_token(sample: Sample) -> float:
    return sample.cpu_seconds * 1000 / sample.tokens


def _time_to_output(arguments: list[str]) -> float:
    command = [sys.executable, "-P", "-m", "tenuto", *arguments]
    started = perf_counter()
    with Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as child:
        assert child.stdout
        child.stdout.read(1)
        seconds = perf_counter() - started
        _, complaint = child.communicate()
    if child.returncode:
        raise EngineError(f"`tenuto {arguments[0]}` failed: {complaint.decode(errors='replace')}")
    return seconds
