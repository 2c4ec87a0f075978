"""glibc keeps freed memory for the thread that used it. Every model has new threads, so a process
that swaps models would keep much of each. Other allocators are left alone."""

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # mallopt's parameters
_LARGE_BYTES = 2 * 2**20  # more than a step allocates

_process = ctypes.CDLL(None) if sys.platform == "linux" else None


def trim() -> None:
    """Returns the free pages amid the heap to the system."""
    _call("malloc_trim", 0)


def limit_retention() -> None:
    """Makes all threads share one heap and free large blocks at once. This costs little, since they
    seldom allocate at the same time. Call it before threads start, and not from a library."""
    _call("mallopt", _ARENA_MAX, 1)
    _call("mallopt", _MMAP_THRESHOLD, _LARGE_BYTES)
    _call("mallopt", _TRIM_THRESHOLD, 2 * _LARGE_BYTES)


def _call(name: str, *arguments: int) -> None:
    if function := getattr(_process, name, None):
        function(*arguments)
