"""Other load on the machine, from the system's counters at two moments."""

import mmap
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import psutil

from tenuto.hardware.cgroup import ROOT, groups, read_counts, read_text
from tenuto.hardware.cpu import allowed_cpus

_TICKS = 100  # a second, in /proc


@dataclass(frozen=True, slots=True)
class Neighbour:
    pid: int
    name: str
    cores: float


@dataclass(frozen=True, slots=True)
class Activity:
    """What happened over `seconds`, on the processors that this process may use."""

    seconds: float
    others_cores: float = 0  # kept busy by other programs, in this container or outside it
    stolen_cores: float = 0  # by the host of this virtual machine
    throttled_share: float = 0  # of the quota's periods
    swapped_bytes: int = 0  # in and out
    reread_bytes: int = 0  # of files, because memory was too short to keep them
    neighbours: tuple[Neighbour, ...] = ()  # busiest first


@dataclass(frozen=True, slots=True)
class Counters:
    """The system's counters at one moment. They only grow, and a missing one stays at 0."""

    seconds: float
    counts: Mapping[str, float]
    processes: Mapping[tuple[int, str], float]  # their processor time

    def since(self, former: "Counters") -> Activity:
        seconds = max(self.seconds - former.seconds, 1e-6)
        grown = {name: max(0, count - former.counts[name]) for name, count in self.counts.items()}
        neighbours = [
            Neighbour(*process, (spent - former.processes[process]) / seconds)
            for process, spent in self.processes.items()
            if spent - former.processes.get(process, spent) > 0.1 * seconds
        ]
        seen_cores = sum(neighbour.cores for neighbour in neighbours)
        return Activity(
            seconds,
            others_cores=max(seen_cores, (grown["busy"] - grown["own"]) / seconds),
            stolen_cores=grown["stolen"] / seconds,
            throttled_share=grown["throttled"] / max(grown["periods"], 1),
            swapped_bytes=int(grown["swapped"]) * mmap.PAGESIZE,
            reread_bytes=int(grown["reread"]) * mmap.PAGESIZE,
            neighbours=tuple(sorted(neighbours, key=lambda neighbour: -neighbour.cores)),
        )


def read_counters(root: Path = ROOT, *, processes: bool = False) -> Counters:
    """Reads a few small files, and with `processes`, each other process's CPU time."""
    counts = _processor_seconds(root) | _throttling(root) | _paging(root)
    return Counters(monotonic(), counts, _other_processes() if processes else {})


def _processor_seconds(root: Path) -> dict[str, float]:
    names, busy, stolen = {f"cpu{cpu}" for cpu in allowed_cpus()}, 0, 0
    with suppress(ValueError):
        for name, *ticks in map(str.split, read_text(root / "proc/stat").splitlines()):
            if name in names:
                user, nice, system, _, _, _, _, steal = map(int, ticks[:8])
                busy, stolen = busy + user + nice + system, stolen + steal
    after_name = read_text(root / "proc/self/stat").rpartition(")")[2].split()
    own = sum(map(int, after_name[11:15]))  # with that of children that have ended
    return {"busy": busy / _TICKS, "own": own / _TICKS, "stolen": stolen / _TICKS}


def _throttling(root: Path) -> dict[str, float]:
    stats = [read_counts(group / "cpu.stat") for group in groups("cpu", root)]
    worst = max([{}, *stats], key=lambda stat: stat.get("nr_throttled", 0))
    return {"periods": worst.get("nr_periods", 0), "throttled": worst.get("nr_throttled", 0)}


def _paging(root: Path) -> dict[str, float]:
    """Pages swapped and read again. The latter are our own cgroup's, if it counts them."""
    system = read_counts(root / "proc/vmstat")
    stats = [*(read_counts(group / "memory.stat") for group in groups("memory", root)), system]
    names = ("workingset_refault_file", "workingset_refault")  # before Linux 5.9
    reread = next((stat[name] for stat in stats for name in names if name in stat), 0)
    return {"swapped": system.get("pswpin", 0) + system.get("pswpout", 0), "reread": reread}


def _other_processes() -> dict[tuple[int, str], float]:
    ours, found = allowed_cpus(), {}
    for pid in set(psutil.pids()) - {0, os.getpid()}:  # 0 is Windows's idle process
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            with process.oneshot():
                if not hasattr(process, "cpu_affinity") or ours & set(process.cpu_affinity() or ()):
                    found[pid, process.name()] = sum(process.cpu_times()[:2])
    return found
