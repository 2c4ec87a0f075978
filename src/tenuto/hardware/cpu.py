"""How many threads this process can really keep busy. One too many costs far more than it gives."""

import os
import platform
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from tenuto.hardware.cgroup import ROOT, groups, read_text

_VECTOR_FLAGS = {"avx512bw": "avx512", "avx2": "avx2", "asimd": "neon"}  # widest first


def default_threads(root: Path = ROOT) -> int:
    """The least of the physical cores that we may run on and the cgroup's quota, rounded down."""
    return within_quota(count_cores(allowed_cpus(), root), read_quota(root))


def within_quota(cores: int, quota: float | None) -> int:
    return max(1, min(cores, int(quota or cores)))


def allowed_cpus() -> frozenset[int]:
    """The logical processors that the calling thread may run on."""
    if sys.platform == "linux":
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def count_cores(cpus: Collection[int], root: Path = ROOT) -> int:
    """The physical cores that those logical processors belong to."""
    folder = root / "sys/devices/system/cpu"
    cores = {read_text(folder / f"cpu{cpu}/topology/thread_siblings_list") for cpu in cpus}
    if all(cores):
        return len(cores)
    return min(len(cpus), psutil.cpu_count(logical=False) or len(cpus))


def read_quota(root: Path = ROOT) -> float | None:
    """How many cores' worth of time the strictest cgroup allows, if any limits it."""
    quotas = []
    for group in groups("cpu", root):
        v1 = (group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        match read_text(group / "cpu.max").split() or [*filter(None, map(read_text, v1))]:
            case quota, period if quota.isdecimal():  # otherwise "max" or -1
                quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def processor_name(root: Path = ROOT) -> str:
    return _describe(root, "model name") or platform.processor() or platform.machine()


def vector_instructions(root: Path = ROOT) -> str | None:
    """The widest vector instructions: avx512, avx2, neon or none. None if unknown."""
    if flags := _describe(root, "flags", "Features").split():
        return next((name for flag, name in _VECTOR_FLAGS.items() if flag in flags), "none")
    return "neon" if platform.machine().lower() in ("arm64", "aarch64") else None


def cache_bytes(root: Path = ROOT) -> int:
    """The size of all last-level caches together, or 0 if it is not known."""
    sizes = {}
    for cpu in allowed_cpus():
        folder = root / f"sys/devices/system/cpu/cpu{cpu}/cache/index3"
        sizes[read_text(folder / "shared_cpu_list")] = read_text(folder / "size")[:-1]
    return sum(int(size) * 1024 for size in sizes.values() if size.isdecimal())


def _describe(root: Path, *labels: str) -> str:
    with suppress(OSError), (root / "proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith(labels):
                return line.partition(":")[2].strip()
    return ""
