"""What a load does with a forecast: it warns, places its threads, and explains a shortfall."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tenuto.core.events import Notice, Report
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header
from tenuto.hardware import numa
from tenuto.hardware.activity import Activity, Counters, read_counters
from tenuto.hardware.memory import read_memory
from tenuto.hosting.loading import LoadPlan
from tenuto.hosting.performance import survey
from tenuto.hosting.performance.advice import format_speed, in_four_bits
from tenuto.hosting.performance.causes import Scene, find_causes
from tenuto.memory.forecast import SHORT_DEPTH, Division, Forecast, forecast_division
from tenuto.memory.placement import place
from tenuto.memory.state_size import estimate_state

SLOW_TOKENS_PER_SECOND = 5  # slower than people read, and easily taken for a hang
FAR_BELOW = 0.4  # of the plan

_LEAST_MEASURED_BYTES = 50 * 10**6  # a smaller model is quick anywhere
_GLANCE_SECONDS = 0.15


@dataclass(frozen=True, slots=True)
class Expectation:
    forecast: Forecast
    measured: bool  # if not, the speeds rest on assumed rates, and no run is held to them
    counters: Counters  # at the load

    @property
    def tokens_per_second(self) -> float:
        return self.forecast.tokens_per_second

    @property
    def prompt_tokens_per_second(self) -> float:
        return self.forecast.prompt_tokens_per_second


def expect(header: Header, plan: LoadPlan, options: LoadOptions, report: Report) -> Expectation:
    """Call it before the weights are loaded. It measures the machine about once a week."""
    worth_it = header.size_bytes >= _LEAST_MEASURED_BYTES
    devices = plan.split.devices if plan.split else ()
    machine = survey.this_machine(devices, fresh_seconds=survey.WEEK_SECONDS if worth_it else None)
    if plan.placement.mapped:
        machine = survey.with_disk(machine, header)
    verdict, placement = plan.verdict, plan.placement
    state = estimate_state(header, options.cache_type)
    split = plan.split or place(
        header, (), LoadOptions(), verdict.cell_bytes, plan.capacity.context, verdict.slot_bytes
    )
    ours = bool(placement.instruction_set)
    weights = placement.mapped, ours, placement.keeps_shared
    division = Division(split, plan.capacity, plan.attention(header), *weights)
    forecast = forecast_division(header, machine, survey.respecting(options), state, division)
    if options.numa == "isolate" and forecast.numa.policy == "interleave":
        report(Notice(f"Spreading over all NUMA nodes, since {forecast.numa.reason}."))
    if worth_it and forecast.tokens_per_second < SLOW_TOKENS_PER_SECOND:
        report(Notice(_warning(forecast)))
    return Expectation(forecast, worth_it and not devices, read_counters())


@contextmanager
def placed(expectation: Expectation) -> Iterator[int]:
    """Load the weights and start the engine's thread inside it. Gives the number of threads."""
    forecast = expectation.forecast
    with numa.applied(forecast.numa):
        if forecast.division.file_backed:
            for path in forecast.header.paths:
                numa.drop_misplaced_cache(path, forecast.numa)
        yield forecast.threads


def falls_short(expectation: Expectation, tokens_per_second: float, depth: int) -> bool:
    """For a generation that ran alone, with `depth` tokens behind it."""
    expected = expectation.forecast.pace.tokens_per_second(depth)
    return expectation.measured and 0 < tokens_per_second < FAR_BELOW * expected


def shortfall(
    expectation: Expectation, tokens_per_second: float, depth: int = SHORT_DEPTH
) -> Notice | None:
    """The likely cause, if it `falls_short`. Finding that takes a fifth of a second."""
    if not falls_short(expectation, tokens_per_second, depth):
        return None
    expected = expectation.forecast.pace.tokens_per_second(depth)
    since_load = read_counters().since(expectation.counters)
    now = glance(_GLANCE_SECONDS)
    activity = replace(since_load, others_cores=now.others_cores, neighbours=now.neighbours)
    gap = f"Expected {format_speed(expected)}, and got {format_speed(tokens_per_second)}."
    if causes := find_causes(scene_of(expectation.forecast, activity)):
        return Notice(f"{gap} {causes[0].title}. {causes[0].evidence} {causes[0].fix}")
    return Notice(f"{gap} `tenuto doctor` with this model may find the cause.")


def glance(seconds: float) -> Activity:
    before = read_counters(processes=True)
    time.sleep(seconds)
    return read_counters(processes=True).since(before)


def scene_of(forecast: Forecast, activity: Activity) -> Scene:
    """For a model that is loaded in this process."""
    if not forecast.division.file_backed:  # then it waits for no file, though its load did
        activity = replace(activity, reread_bytes=0)
    machine = replace(forecast.machine, memory=read_memory())
    resident_bytes = numa.resident_bytes() if len(machine.nodes) > 1 else {}
    return Scene(machine, activity, forecast.threads, forecast.numa.nodes, resident_bytes)


def _warning(forecast: Forecast) -> str:
    seconds = 100 / forecast.prompt_tokens_per_second
    smaller = "A 4-bit quantization" if in_four_bits(forecast) else "A smaller model"
    return (
        f"This will be slow: about {format_speed(forecast.tokens_per_second)}, and "
        f"{seconds:.0f} s to read 100 tokens of a prompt. {smaller} would be faster: "
        "see `tenuto plan`."
    )
