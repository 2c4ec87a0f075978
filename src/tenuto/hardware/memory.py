"""How much memory this process can take without paging or being killed."""

from pathlib import Path

import psutil

from tenuto.hardware.cgroup import ROOT, groups, read_words

_FILES = (  # limit, usage, and the prefix in memory.stat
    ("memory.max", "memory.current", ""),  # v2
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # v1
)


def available_bytes(root: Path = ROOT) -> int:
    """Cached files count as free, since the kernel drops them on demand."""
    available = psutil.virtual_memory().available
    for group in groups("memory", root):
        words = read_words(group / "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        for limit_file, usage_file, prefix in _FILES:
            match (*read_words(group / limit_file), *read_words(group / usage_file)):
                case limit, usage if limit.isdecimal():
                    cached = sum(
                        stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive")
                    )
                    available = min(available, int(limit) - int(usage) + cached)
    return max(available, 0)
