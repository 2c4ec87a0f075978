"""A model's files as they were when it was loaded, whatever is at their paths by now."""

import hashlib
import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np

from tenuto import _native
from tenuto.core.errors import ModelFileError, StorageError
from tenuto.core.events import Progress, Report, ignore
from tenuto.core.files import home
from tenuto.core.memo import remembered


class WeightsFiles:
    """They stay open, so only overwriting them in place can take their content away.

    While this lives, a mapping of them that can no longer be read gives zeros, and does not end
    the process. Whoever computes from one looks at `failure` afterwards.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths, opened = list(paths), ExitStack()
        weakref.finalize(self, opened.close).atexit = False
        try:
            self._files = [opened.enter_context(path.open("rb")) for path in self._paths]
        except OSError as error:
            cause = f"Cannot read {error.filename}: {error.strerror}."
            raise ModelFileError(f"{cause} Get the file again.") from error
        self._watch = _native.FileWatch([file.fileno() for file in self._files])
        self._stats = [os.fstat(file.fileno()) for file in self._files]
        self._lock = threading.Lock()
        self._sha256 = ""

    @property
    def overwritten(self) -> bool:
        return self._watch.written or not self._match(os.fstat(f.fileno()) for f in self._files)

    @property
    def failure(self) -> str:
        """Why a mapping of them no longer holds the weights, or ""."""
        name = self._paths[0].name
        with suppress(OSError):  # such as a network folder that is gone
            if self.overwritten:
                return f"{name} was overwritten while it was in use. Load the model again."
            if not self._watch.unreadable:
                return ""
        return f"{name} can no longer be read. Check its disk, and load the model again."

    @property
    def may_be_overwritten(self) -> bool:
        """Neither Tenuto's store nor Ollama's ever writes to a file that it has finished."""
        path = self._paths[0].resolve()
        return not (path.is_relative_to(home().resolve()) or path.name.startswith("sha256-"))

    def check_in_place(self) -> None:
        """Raises unless their paths still lead to them, unchanged."""
        with suppress(OSError):
            if self._match(path.stat() for path in self._paths) and not self._watch.written:
                return
        raise ModelFileError(f"{self._paths[0].name} has changed or is gone. Load the model again.")

    def map(self) -> int:
        """The address of a mapping of the first, which lasts as long as this does."""
        self._mapping = mmap.mmap(self._files[0].fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._mapping, np.uint8).ctypes.data

    def sha256(self, report: Report = ignore) -> str:
        """Of the shards, one after the other. Reads them all, the first time that anybody asks."""
        with self._lock:
            digest = partial(self._digest, report)
            self._sha256 = self._sha256 or str(remembered(["sha256"], self._stats, digest))
            return self._sha256

    def identity(self, *, is_hashed: bool) -> object:
        """Tells them from other weights. Unless they are hashed, also from copies of themselves."""
        return self.sha256() if is_hashed else [(*_version(s), s.st_ctime_ns) for s in self._stats]

    def _match(self, stats: Iterable[os.stat_result]) -> bool:
        return list(map(_version, stats)) == list(map(_version, self._stats))

    def _digest(self, report: Report) -> str:
        digest, name = hashlib.sha256(), self._paths[0].name
        done_bytes, total_bytes = 0, sum(stat.st_size for stat in self._stats)
        try:
            for file in self._files:
                file.seek(0)
                while chunk := file.read(2**20):
                    digest.update(chunk)
                    done_bytes += len(chunk)
                    report(Progress("Hashing the model, this once", done_bytes, total_bytes))
        except OSError as error:
            raise StorageError(f"Cannot read {name}: {error.strerror}. Check its disk.") from error
        if self.overwritten:
            raise StorageError(
                f"{name} was overwritten after it was loaded, so nothing saved now could be "
                "restored. Load the model again."
            )
        return digest.hexdigest()


def _version(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
