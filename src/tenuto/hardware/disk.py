"""How fast a file can be read when the system's cache does not have it."""

import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path
from time import perf_counter

_REQUEST_BYTES = 2**20  # about one expert's matrix
_REQUESTS = 64
_MOST_SECONDS = 0.3


def read_bandwidth(path: Path) -> float | None:
    """In bytes a second, for requests all over the file. None if the cache cannot be bypassed."""
    if sys.platform != "linux":
        return None
    with suppress(OSError):  # a file system without O_DIRECT
        stat = path.stat()
        count = stat.st_size // _REQUEST_BYTES
        if count < _REQUESTS or stat.st_blocks * 512 < stat.st_size / 2:  # holes cost nothing
            return None
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        with os.fdopen(descriptor, "rb", buffering=0), mmap.mmap(-1, _REQUEST_BYTES) as aligned:
            started, done_bytes = perf_counter(), 0
            for index in range(0, count, count // _REQUESTS):
                done_bytes += os.preadv(descriptor, [aligned], index * _REQUEST_BYTES)
                if perf_counter() - started > _MOST_SECONDS:
                    break
            return done_bytes / (perf_counter() - started)
    return None
