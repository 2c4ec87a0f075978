"""This machine. Its speed is measured seldom, and what was measured is kept in the home folder."""

import math
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from statistics import median

from tenuto import __version__
from tenuto.backend import kernels, library
from tenuto.core import memo
from tenuto.core.files import MALFORMED
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header
from tenuto.hardware import cpu, disk, numa
from tenuto.hardware.activity import Activity, read_counters
from tenuto.hardware.device import Device
from tenuto.hardware.machine import UNTUNED, Machine, Rates, TimedRun
from tenuto.hardware.memory import read_memory, read_swap
from tenuto.hosting.performance import microbenchmark

WEEK_SECONDS = 7 * 24 * 3600

_RETRY_SHARE = 0.001  # of the usual wait, after a measurement that other programs disturbed
_KEPT_SAMPLES, _KEPT_RUNS = 5, 200
_SLEEPING_SECONDS = 1e-4  # threads that take this long to meet have lost their processors
_SWEEP_BYTES = 2**27, 2**30  # the least and the most
_UNMEASURED_BANDWIDTH = 20e9


@dataclass(frozen=True, slots=True)
class _Sample:
    rates: Rates
    taken: float
    quiet: bool


def read_this_machine(devices: tuple[Device, ...] = ()) -> Machine:
    """With the rates of a typical machine: see `measured`."""
    memory, quota, vector = read_memory(), cpu.read_quota(), cpu.vector_instructions()
    cpus = cpu.allowed_cpus()
    nodes = numa.read_nodes()
    if len(nodes) < 2:
        nodes = (numa.Node(0, cpu.count_cores(cpus), memory.available_bytes, cpus),)
    typical = Rates.typical(vector, _UNMEASURED_BANDWIDTH)
    name, swap_bytes = cpu.processor_name(), read_swap()[0]
    return Machine(name, vector, nodes, memory, typical, quota, swap_bytes, devices)


def with_disk(machine: Machine, header: Header) -> Machine:
    """With the speed of the disk that holds this model, if it is here."""
    if not header.paths:
        return machine
    return replace(machine, disk_bandwidth=disk.read_bandwidth(header.paths[-1]))


def respecting(options: LoadOptions) -> LoadOptions:
    """The options as they will work out in this process."""
    if options.numa == "auto" and numa.memory_policy()[0]:  # the user's choice, as by numactl
        options = replace(options, numa="off")
    if options.kernels != "stock" and kernels.attach():
        options = replace(options, kernels="stock")
    return options


def measured(machine: Machine, fresh_seconds: float = WEEK_SECONDS) -> Machine:
    """With the median of the last quiet measurements. Disturbed ones serve only until there is one.

    It measures again if the last time is more than `fresh_seconds` ago.
    """
    one_node = numa.choices(machine.nodes, "isolate", 0, _SWEEP_BYTES[1])[0]
    threads = cpu.within_quota(one_node.cores, machine.quota)
    question = _question("rates", machine, threads)
    samples = _recall_samples(question)
    if samples and not samples[-1].quiet:
        fresh_seconds *= _RETRY_SHARE
    if not samples or not 0 <= time.time() - samples[-1].taken < fresh_seconds:
        with numa.applied(one_node):
            newest = _measure(threads, machine.memory.available_bytes)
        trusted = [sample for sample in samples if sample.quiet or not newest.quiet]
        samples = [*sorted(trusted, key=lambda s: s.quiet)[1 - _KEPT_SAMPLES :], newest]
        memo.remember(question, (), list(map(asdict, samples)))
    machine = replace(machine, runs=recall_runs(machine))
    if quiet := [sample.rates for sample in samples if sample.quiet]:
        return replace(machine, rates=_median(quiet))
    best = max((sample.rates for sample in samples), key=lambda rates: rates.bandwidth)
    return replace(machine, rates=best, disturbed=True)


def remember_run(machine: Machine, run: TimedRun) -> None:
    """For later forecasts. Only the latest few of each model count."""
    runs = [*recall_runs(machine), run][-_KEPT_RUNS:]
    older = [other for other in runs if other[:2] == run[:2]][:-_KEPT_SAMPLES]
    for other in older:
        runs.remove(other)
    memo.remember(_question("runs", machine, machine.threads), (), runs)


def is_disturbed(activity: Activity, threads: int) -> bool:
    lost_cores = activity.others_cores + activity.stolen_cores
    return lost_cores > max(0.2, 0.05 * threads) or activity.throttled_share > 0.5


def _question(topic: str, machine: Machine, threads: int) -> object:
    """Machines may share a home folder, so each processor and thread count has its own answers."""
    code = [(stat.st_size, stat.st_mtime_ns) for stat in library.code_files()]
    return [topic, __version__, code, machine.name, kernels.instruction_set(), threads]


def recall_runs(machine: Machine) -> tuple[TimedRun, ...]:
    with suppress(*MALFORMED):
        stored = memo.recall(_question("runs", machine, machine.threads)) or ()
        runs = (TimedRun(str(model), kind, float(ratio)) for model, kind, ratio in stored)
        return tuple(run for run in runs if 0 < run.ratio < math.inf)
    return ()


def _measure(threads: int, available_bytes: int) -> _Sample:
    least, most = _SWEEP_BYTES
    wanted_bytes = min(max(4 * cpu.cache_bytes(), least), most)
    sweep_bytes = min(wanted_bytes, available_bytes // 3)
    before = read_counters()
    rates = microbenchmark.measure(threads, sweep_bytes)
    activity = read_counters().since(before)
    disturbed = (
        is_disturbed(activity, threads)
        or sweep_bytes < wanted_bytes
        or rates.bandwidth < 0.8 * rates.core_bandwidth  # its threads had to share a core
        or rates.operation_seconds > _SLEEPING_SECONDS
    )
    if disturbed and threads > 1:  # waiting for each other made them up to forty times slower
        alone = microbenchmark.measure(1, sweep_bytes)
        rates = replace(alone, bandwidth=max(alone.bandwidth, rates.bandwidth))
    return _Sample(rates, time.time(), quiet=not disturbed)


def _median(several: list[Rates]) -> Rates:
    kinds = several[-1].arithmetic
    return Rates(
        median(rates.bandwidth for rates in several),
        median(rates.core_bandwidth for rates in several),
        {kind: median(r.arithmetic.get(kind, kinds[kind]) for r in several) for kind in kinds},
        median(rates.operation_seconds for rates in several),
    )


def _recall_samples(question: object) -> list[_Sample]:
    """The stored measurements, oldest first. A damaged memo counts as none."""
    with suppress(*MALFORMED):
        samples = [
            _Sample(Rates(**item["rates"]), float(item["taken"]), item["quiet"])
            for item in memo.recall(question) or ()
        ]
        if all(_is_sound(sample.rates) for sample in samples):
            return samples
    return []


def _is_sound(rates: Rates) -> bool:
    numbers = (rates.bandwidth, rates.core_bandwidth, rates.operation_seconds)
    complete = UNTUNED.keys() <= rates.arithmetic.keys()
    return complete and all(0 < n < math.inf for n in (*numbers, *rates.arithmetic.values()))
