"""Looks at the machine, and, given a model, watches it generate for a few seconds."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic

import psutil

from tenuto.api.load import load
from tenuto.backend.devices import devices
from tenuto.core.errors import SettingsError
from tenuto.core.events import Progress, Report, Text
from tenuto.core.options import LoadOptions
from tenuto.diagnose.doctor import setup
from tenuto.formats.header import read_header
from tenuto.hardware import numa
from tenuto.hardware.activity import Activity, read_counters
from tenuto.hardware.gpus import installed_cards
from tenuto.hardware.machine import Machine
from tenuto.hardware.memory import read_swap
from tenuto.hosting.performance import this_machine
from tenuto.hosting.performance.causes import Finding, Observation, find_causes, ranked
from tenuto.hosting.performance.expectation import glance, observe
from tenuto.memory import planner
from tenuto.memory.planner import Plan
from tenuto.store import Store, teams

_GLANCE_SECONDS = 1
_RUN_SECONDS = 3
_RUN_TOKENS = 128
_UNEXPLAINED = 2  # times as slow as the plan


@dataclass(frozen=True, slots=True)
class Diagnosis:
    machine: Machine
    findings: list[Finding]  # the costliest first
    expected_tokens_per_second: float | None = None
    tokens_per_second: float | None = None


def examine(model: str | None, options: LoadOptions, report: Report) -> Diagnosis:
    """Examines the machine, and `model` if one is given. It never pulls the model."""
    store = Store()
    entry = None if model is None else store.find(model)
    if model is not None and entry is None:
        raise store.not_here(model)
    entry = entry and teams.main_alone(entry, report)
    machine = this_machine.read_this_machine(tuple(devices(options.rpc)))
    machine = this_machine.measured(machine, fresh_seconds=0)
    plan = None
    if entry:
        header = read_header(entry.path)
        machine = this_machine.with_disk(machine, header)
        options = replace(options, context=options.context or entry.context)
        plan = planner.plan(header, machine, this_machine.respecting(options))
    findings = list(setup.of_build(setup.Build.installed(), machine.vector, options))
    findings += [
        *setup.of_limits(machine, read_swap()[1], plan),
        *setup.of_gpus(installed_cards(), machine, options, plan),
        *(setup.of_model(plan) if plan else ()),
        *(setup.of_guessing(plan, model) if plan and model else ()),
    ]
    if not plan or plan.refusal:
        findings = ranked(findings + _without_a_run(machine, options))
        return Diagnosis(machine, sorted(findings, key=lambda finding: finding.cause != "refused"))
    speed, seen = _run(plan, options, report)
    findings += scale_to_gap(find_causes(seen), plan.forecast.tokens_per_second / speed)
    return Diagnosis(machine, ranked(_joined(findings)), plan.forecast.tokens_per_second, speed)


def scale_to_gap(causes: list[Finding], gap: float) -> list[Finding]:
    """Scales the causes' slowdowns to multiply to `gap`: planned over measured speed."""
    if not causes and gap > _UNEXPLAINED:
        evidence = f"It ran {gap:.1f} times as slowly as planned, and no counter shows why."
        fix = "Check the cooling and the power settings, and on a virtual machine, its host."
        return [Finding("unknown", "It is slower than its plan", evidence, fix, gap)]
    total = sum(math.log(cause.slowdown or 1) for cause in causes)
    power = math.log(max(gap, 1)) / total if total else 0
    return [replace(cause, slowdown=(cause.slowdown or 1) ** power) for cause in causes]


def _joined(findings: list[Finding]) -> list[Finding]:
    """A model that does not fit, and the paging that was seen, are one finding."""
    by_cause = {finding.cause: finding for finding in findings}
    if (memory := by_cause.get("memory")) and (paging := by_cause.pop("paging", None)):
        paged = paging.evidence.partition(", with")[0]
        cost = (memory.slowdown or 1) * (paging.slowdown or 1)
        evidence = f"{memory.evidence} It is paging: {paged}."
        by_cause["memory"] = replace(memory, evidence=evidence, slowdown=cost)
    return list(by_cause.values())


def _without_a_run(machine: Machine, options: LoadOptions) -> list[Finding]:
    """Findings from the machine's counters, and the NUMA placement of running models."""
    threads = options.threads or machine.threads
    findings = find_causes(Observation(machine, glance(_GLANCE_SECONDS), threads, machine.nodes))
    for pid, nodes in _engines(machine) if len(machine.nodes) > 1 else ():
        seen = Observation(machine, Activity(1), 1, nodes, numa.resident_bytes(pid))
        remote = (finding for finding in find_causes(seen) if finding.cause == "numa")
        findings += [replace(f, evidence=f"In process {pid}, {f.evidence}") for f in remote]
    return findings


def _engines(machine: Machine) -> Iterator[tuple[int, tuple[numa.Node, ...]]]:
    """Other Tenuto processes that hold a model, and the nodes of their busiest thread."""
    if sys.platform != "linux":  # elsewhere there is one node
        return
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.memory_info().rss > 5 * 10**8 and "tenuto" in " ".join(process.cmdline()):
                busiest = max(process.threads(), key=lambda thread: thread.user_time)
                cpus = set(psutil.Process(busiest.id).cpu_affinity() or ())
                if nodes := tuple(node for node in machine.nodes if node.cpus & cpus):
                    yield process.pid, nodes


def _run(plan: Plan, options: LoadOptions, report: Report) -> tuple[float, Observation]:
    """Times a short answer, and observes the machine. Load notices would repeat the findings."""

    def progress_only(event: object) -> None:
        if isinstance(event, Progress):
            report(event)

    path = plan.header.paths[0]
    with (
        load(path, draft="off", progress=progress_only, **options.for_timing()) as model,
        model.complete([1], max_tokens=_RUN_TOKENS, ignore_eos=True, seed=0) as reply,
    ):
        events = (event for event in reply.events() if isinstance(event, Text) and event.tokens)
        next(events, None)  # the first step pays for the memory that it touches
        before = read_counters(processes=True)
        for _ in events:
            if monotonic() - before.seconds > _RUN_SECONDS:
                break
        activity = read_counters(processes=True).since(before)
        seen = observe(plan, activity)
        reply.cancel()
        if speed := reply.result().timings.predicted_per_second:
            return speed, seen
    raise SettingsError("The context is too small for a timed run. Choose a larger --context.")
