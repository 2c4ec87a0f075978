"""How many threads this process can really keep busy. One too many costs far more than it gives."""

import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

from tenuto.hardware.cgroup import ROOT, groups, read_words


def default_threads(root: Path = ROOT) -> int:
    """The least of the physical cores that we may run on and the cgroup's quota, rounded down."""
    return max(1, min([_usable_cores(root), *_quotas(root)]))


def processor_name(root: Path = ROOT) -> str:
    with suppress(OSError):
        for line in (root / "proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _usable_cores(root: Path) -> int:
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        cpus = root / "sys/devices/system/cpu"
        cores = {read_words(cpus / f"cpu{cpu}/topology/thread_siblings_list") for cpu in allowed}
        if all(cores):
            return len(cores)
        return min(len(allowed), psutil.cpu_count(logical=False) or len(allowed))
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _quotas(root: Path) -> list[int]:
    quotas = []
    for group in groups("cpu", root):
        match read_words(group / "cpu.max") or (
            *read_words(group / "cpu.cfs_quota_us"),
            *read_words(group / "cpu.cfs_period_us"),
        ):
            case quota, period if quota.isdecimal():  # otherwise "max" or -1
                quotas.append(int(quota) // int(period))
    return quotas
