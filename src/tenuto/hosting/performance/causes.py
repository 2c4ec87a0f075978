"""Why a run falls short of its plan. Each cause is a pure function of what was seen."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tenuto.core.units import format_bytes
from tenuto.hardware import numa
from tenuto.hardware.activity import Activity
from tenuto.hardware.machine import Machine
from tenuto.memory.speed import ASSUMED_DISK_BANDWIDTH

_BUSY_CORES = 0.35  # less than this is a desktop at rest
_PAGING_BYTES_PER_SECOND = 2e6
_THROTTLED_SHARE = 0.1
_SHARED_CORE_COST = 1.25  # when two threads run on one core's hyper-threads


@dataclass(frozen=True, slots=True)
class Finding:
    cause: str  # a fixed word, for programs
    title: str
    evidence: str
    fix: str
    slowdown: float | None = None  # how many times as long a token takes for it, if that is known


@dataclass(frozen=True, slots=True)
class Observation:
    """A run with `threads`, on the cores of `nodes`, with so many bytes on each node."""

    machine: Machine
    activity: Activity
    threads: int
    nodes: tuple[numa.Node, ...]
    resident_bytes: Mapping[int, int] = field(default_factory=dict)

    @property
    def cpus(self) -> int:
        return sum(len(node.cpus) or node.cores for node in self.machine.nodes)


def find_causes(seen: Observation) -> list[Finding]:
    looks = (_threads, _throttling, _neighbours, _stealing, _paging, _swapping, _remote_memory)
    return ranked(finding for look in looks for finding in look(seen))


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -(finding.slowdown or 0))


def _crowding(seen: Observation, others_cores: float) -> float:
    """Helper threads leave busy cores to the others, and the leading one takes its turn."""
    wanted = seen.threads + others_cores
    if wanted > seen.cpus + _BUSY_CORES:
        left = max(seen.cpus - others_cores, min(1, seen.cpus / (1 + others_cores)))
        return max(_SHARED_CORE_COST, min(seen.threads, seen.cpus) / left)
    return _SHARED_CORE_COST if wanted > seen.machine.cores + _BUSY_CORES else 1


def _threads(seen: Observation) -> Iterator[Finding]:
    machine = seen.machine
    if seen.threads > machine.cores:
        yield Finding(
            "threads",
            "Too many threads",
            f"{seen.threads} threads share {machine.cores} physical cores.",
            f"Leave --threads out, or use --threads {machine.threads}.",
            _crowding(seen, 0),
        )


def _throttling(seen: Observation) -> Iterator[Finding]:
    quota, share = seen.machine.quota, seen.activity.throttled_share
    if quota and (seen.threads > quota or share > _THROTTLED_SHARE):
        stops = f", and it was stopped in {share:.0%} of the periods" * (share > 0)
        fewer = f"Use --threads {seen.machine.threads}, or raise"
        yield Finding(
            "throttling",
            "The CPU quota throttles it",
            f"{seen.threads} threads run under a cgroup's quota of {quota:g} cores{stops}.",
            f"{fewer if seen.threads > seen.machine.threads else 'Raise'} the quota (--cpus).",
            max(seen.threads / quota, 1 + share),
        )


def _neighbours(seen: Observation) -> Iterator[Finding]:
    activity = seen.activity
    threads = min(seen.threads, seen.machine.cores)
    if activity.others_cores > max(0, seen.machine.cores - threads) + _BUSY_CORES:
        named = [f"{n.name!r} (pid {n.pid}, {n.cores:.0%})" for n in activity.neighbours[:3]]
        who = f": {', '.join(named)}" if named else ", none of which can be seen from here"
        yield Finding(
            "neighbours",
            "Other programs are busy",
            f"They keep {activity.others_cores:.1f} of {seen.machine.cores} cores busy{who}.",
            "Stop them, or give them a lower priority (nice).",
            _crowding(replace(seen, threads=threads), activity.others_cores),
        )


def _stealing(seen: Observation) -> Iterator[Finding]:
    if (share := seen.activity.stolen_cores / seen.threads) > 0.1:
        yield Finding(
            "steal",
            "The virtual machine's host is busy",
            f"It takes away the time of {seen.activity.stolen_cores:.1f} cores.",
            "Move to a machine with dedicated cores.",
            1 + 2 * share,
        )


def _disk_cost(seen: Observation, size_bytes: int) -> float | None:
    """None, if the traffic is too light to matter."""
    rate = size_bytes / seen.activity.seconds
    share = rate / (seen.machine.disk_bandwidth or ASSUMED_DISK_BANDWIDTH)
    return None if rate < _PAGING_BYTES_PER_SECOND else 1.5 / (1 - min(share, 0.9))


def _paging(seen: Observation) -> Iterator[Finding]:
    activity, memory = seen.activity, seen.machine.memory
    if cost := _disk_cost(seen, activity.reread_bytes):
        rate = format_bytes(activity.reread_bytes / activity.seconds)
        more = "raise the memory limit" if memory.capped else "close other programs"
        yield Finding(
            "paging",
            "Memory is short, so files are read again and again",
            f"{rate} a second come back from the disk, with {memory}.",
            f"Choose a smaller model, quantization or context, or {more}. Swap would not help.",
            cost,
        )


def _swapping(seen: Observation) -> Iterator[Finding]:
    activity = seen.activity
    if cost := _disk_cost(seen, activity.swapped_bytes):
        rate = format_bytes(activity.swapped_bytes / activity.seconds)
        yield Finding(
            "swap",
            "The system is swapping",
            f"{rate} a second go to swap or come back, with {seen.machine.memory}.",
            "Close other programs, or lower --memory-limit or --context. More swap would not help.",
            2 * cost,  # its requests are small, and it writes too
        )


def _remote_memory(seen: Observation) -> Iterator[Finding]:
    sizes, nodes = seen.resident_bytes, seen.nodes
    if sum(sizes.values()) and (share := numa.misplaced_share(sizes, nodes)) > numa.MISPLACED_SHARE:
        pages = ", ".join(f"{format_bytes(sizes[n])} on node {n}" for n in sorted(sizes))
        threads = " and ".join(str(node.number) for node in nodes)
        yield Finding(
            "numa",
            "Memory lies on the wrong NUMA node",
            f"{numa.remote_share(sizes, nodes):.0%} of the reads are remote: {pages}, "
            f"and threads on node {threads}.",
            "Load the model again with --numa interleave, and without numactl.",
            1 + share,
        )
