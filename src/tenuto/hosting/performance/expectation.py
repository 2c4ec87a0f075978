"""Warns when a model will be slow, and explains why when it is slower than its forecast."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tenuto.core.events import Notice, Report
from tenuto.hardware import numa
from tenuto.hardware.activity import Activity, Counters, read_counters
from tenuto.hardware.machine import Machine
from tenuto.hardware.memory import read_memory
from tenuto.hosting.performance import this_machine
from tenuto.hosting.performance.advice import format_speed, in_four_bits
from tenuto.hosting.performance.causes import Observation, find_causes
from tenuto.memory.planner import Plan
from tenuto.memory.profile import Profile

SLOW_TOKENS_PER_SECOND = 5  # slower than people read, and easily taken for a hang
FAR_BELOW = 0.4  # of the plan

_LEAST_MEASURED_BYTES = 50 * 10**6  # a smaller model is quick anywhere
_GLANCE_SECONDS = 0.15


@dataclass(frozen=True, slots=True)
class Expectation:
    plan: Plan
    measured: bool  # if not, the speeds rest on assumed rates, and no run is held to them
    counters: Counters  # at the load


def measured_for(profile: Profile, machine: Machine) -> Machine:
    """With the speeds that this model's forecast needs. They are measured about once a week."""
    if _is_worth_measuring(profile):
        machine = this_machine.measured(machine)
    return this_machine.with_disk(machine, profile.header) if profile.placement.mapped else machine


def expect(plan: Plan, report: Report) -> Expectation:
    """Call it before the weights are loaded."""
    forecast, measured = plan.forecast, _is_worth_measuring(plan.main)
    if plan.options.numa == "isolate" and forecast.numa.policy == "interleave":
        report(Notice(f"Spreading over all NUMA nodes, since {forecast.numa.reason}."))
    if measured and forecast.tokens_per_second < SLOW_TOKENS_PER_SECOND:
        report(Notice(_warning(plan)))
    return Expectation(plan, measured and not plan.main.split.devices, read_counters())


@contextmanager
def placed(plan: Plan) -> Iterator[None]:
    """Weights that are loaded and threads that are started inside it go to the plan's nodes."""
    choice = plan.forecast.numa
    with numa.applied(choice):
        if plan.main.placement.reads_file:
            for path in plan.header.paths:
                numa.drop_misplaced_cache(path, choice)
        yield


def falls_short(expectation: Expectation, tokens_per_second: float, depth: int) -> bool:
    """For a generation that ran alone, with `depth` tokens behind it."""
    expected = expectation.plan.forecast.speed.tokens_per_second(depth)
    return expectation.measured and 0 < tokens_per_second < FAR_BELOW * expected


def shortfall(expectation: Expectation, tokens_per_second: float, depth: int) -> Notice:
    """The likely cause of a run that `falls_short`. Finding it takes a fifth of a second."""
    expected = expectation.plan.forecast.speed.tokens_per_second(depth)
    since_load = read_counters().since(expectation.counters)
    now = glance(_GLANCE_SECONDS)
    activity = replace(since_load, others_cores=now.others_cores, neighbours=now.neighbours)
    gap = f"Expected {format_speed(expected)}, and got {format_speed(tokens_per_second)}."
    if causes := find_causes(observe(expectation.plan, activity)):
        return Notice(f"{gap} {causes[0].title}. {causes[0].evidence} {causes[0].fix}")
    return Notice(f"{gap} `tenuto doctor` with this model may find the cause.")


def glance(seconds: float) -> Activity:
    before = read_counters(processes=True)
    time.sleep(seconds)
    return read_counters(processes=True).since(before)


def observe(plan: Plan, activity: Activity) -> Observation:
    """For a model that is loaded in this process."""
    if not plan.main.placement.reads_file:  # then it waits for no file, though its load did
        activity = replace(activity, reread_bytes=0)
    machine, forecast = replace(plan.machine, memory=read_memory()), plan.forecast
    resident_bytes = numa.resident_bytes() if len(machine.nodes) > 1 else {}
    return Observation(machine, activity, forecast.threads, forecast.numa.nodes, resident_bytes)


def _is_worth_measuring(profile: Profile) -> bool:
    return profile.header.size_bytes >= _LEAST_MEASURED_BYTES


def _warning(plan: Plan) -> str:
    seconds = 100 / plan.forecast.prompt_tokens_per_second
    smaller = "A 4-bit quantization" if in_four_bits(plan) else "A smaller model"
    return (
        f"This will be slow: about {format_speed(plan.forecast.tokens_per_second)}, and "
        f"{seconds:.0f} s to read 100 tokens of a prompt. {smaller} would be faster: "
        "see `tenuto plan`."
    )
