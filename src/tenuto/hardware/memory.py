"""How much memory this process can take without paging or being killed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from tenuto.core.units import format_bytes
from tenuto.hardware.cgroup import ROOT, groups, read_counts, read_text

MEMORY_SHARE = 0.8  # of what is available, which Tenuto uses by default

_FILES = (  # limit, usage, and the prefix in memory.stat
    ("memory.max", "memory.current", ""),  # v2
    ("memory.high", "memory.current", ""),  # beyond it, the group is slowed until it gives way
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # v1
)


@dataclass(frozen=True, slots=True)
class Memory:
    """The memory of the host or a cgroup. Cached files count as free: the kernel can drop them."""

    total_bytes: int
    used_bytes: int  # cached files included
    cached_bytes: int = 0
    capped: bool = False  # the total is a cgroup's limit

    @property
    def available_bytes(self) -> int:
        return max(0, self.total_bytes - self.used_bytes + self.cached_bytes)

    def __str__(self) -> str:
        total = f"{format_bytes(self.total_bytes)} {'cgroup limit' if self.capped else 'in all'}"
        cached = f" + {format_bytes(self.cached_bytes)} of cached files" * bool(self.cached_bytes)
        used = f"{format_bytes(self.used_bytes)} in use"
        return f"{format_bytes(self.available_bytes)} available = {total} - {used}{cached}"


def available_bytes(root: Path = ROOT) -> int:
    return read_memory(root).available_bytes


def read_memory(root: Path = ROOT) -> Memory:
    """The memory of the host, or of a cgroup if that has less available."""
    return min([_of_host(root), *_of_groups(root)], key=lambda memory: memory.available_bytes)


def read_swap(root: Path = ROOT) -> tuple[int, int]:
    """The size of swap in bytes, and how much of it is in use."""
    if "SwapFree" in (info := read_counts(root / "proc/meminfo")):
        return info["SwapTotal"], info["SwapTotal"] - info["SwapFree"]
    swap = psutil.swap_memory()
    return swap.total, swap.used


def _of_host(root: Path) -> Memory:
    if "MemAvailable" in (info := read_counts(root / "proc/meminfo")):
        total, free, available = info["MemTotal"], info["MemFree"], info["MemAvailable"]
    else:
        memory = psutil.virtual_memory()
        total, free, available = memory.total, memory.free, memory.available
    free = min(free, available)  # the kernel keeps a reserve
    return Memory(total, total - free, available - free)


def _of_groups(root: Path) -> Iterator[Memory]:
    for group in groups("memory", root):
        stat = read_counts(group / "memory.stat")
        for limit_file, usage_file, prefix in _FILES:
            limit, usage = read_text(group / limit_file), read_text(group / usage_file)
            if limit.isdecimal() and usage:
                cached = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield Memory(int(limit), int(usage), cached, capped=True)
