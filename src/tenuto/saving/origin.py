"""Which weights a generation came from, and how they were run."""

import hashlib
import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tenuto.errors import StorageError
from tenuto.memo import remembered
from tenuto.options import CacheType, Kernels


@dataclass(frozen=True, slots=True)
class Origin:
    name: str
    path: str
    sha256: str  # of the GGUF; of shards, one after the other
    context: int
    kernels: Kernels  # "auto", in older files, was always ours
    cache_type: CacheType
    build: str  # all else that decides the bits in a KV cell


class WeightsDigest:
    """Worked out when first wanted. The files stay open, in case they are replaced or deleted."""

    def __init__(self, paths: Iterable[Path]) -> None:
        opened = ExitStack()
        self._files = [opened.enter_context(path.open("rb")) for path in paths]
        self._stats = [os.fstat(file.fileno()) for file in self._files]
        weakref.finalize(self, opened.close).atexit = False
        self._lock = threading.Lock()
        self._sha256 = ""

    def __call__(self) -> str:
        with self._lock:
            self._sha256 = self._sha256 or str(remembered(["sha256"], self._stats, self._read))
            return self._sha256

    def _read(self) -> str:
        digest = hashlib.sha256()
        for file, loaded in zip(self._files, self._stats, strict=True):
            file.seek(0)
            while chunk := file.read(2**20):
                digest.update(chunk)
            if os.fstat(file.fileno()).st_mtime_ns != loaded.st_mtime_ns:
                raise StorageError(
                    f"{file.name} was overwritten after it was loaded, so nothing saved now could "
                    "be restored. Load the model again."
                )
        return digest.hexdigest()
