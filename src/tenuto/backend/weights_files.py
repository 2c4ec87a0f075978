"""A model's files as they were when it was loaded, whatever is at their paths by now."""

import hashlib
import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from tenuto.errors import ModelFileError, StorageError
from tenuto.memo import remembered


class WeightsFiles:
    """They stay open, so only overwriting them in place can take their content away."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths, opened = list(paths), ExitStack()
        weakref.finalize(self, opened.close).atexit = False
        try:
            self._files = [opened.enter_context(path.open("rb")) for path in self._paths]
        except OSError as error:
            cause = f"Cannot read {error.filename}: {error.strerror}."
            raise ModelFileError(f"{cause} Get the file again.") from error
        self._stats = [os.fstat(file.fileno()) for file in self._files]
        self._lock = threading.Lock()
        self._sha256 = ""

    @property
    def overwritten(self) -> bool:
        return not self._match(os.fstat(file.fileno()) for file in self._files)

    def check_in_place(self) -> None:
        """Raises unless their paths still lead to them, unchanged."""
        with suppress(OSError):
            if self._match(path.stat() for path in self._paths):
                return
        raise ModelFileError(f"{self._paths[0].name} has changed or is gone. Load the model again.")

    def sha256(self) -> str:
        """Of the shards, one after the other. Reads them all, the first time that anybody asks."""
        with self._lock:
            self._sha256 = self._sha256 or str(remembered(["sha256"], self._stats, self._digest))
            return self._sha256

    def _match(self, stats: Iterable[os.stat_result]) -> bool:
        return list(map(_version, stats)) == list(map(_version, self._stats))

    def _digest(self) -> str:
        digest, name = hashlib.sha256(), self._paths[0].name
        try:
            for file in self._files:
                file.seek(0)
                while chunk := file.read(2**20):
                    digest.update(chunk)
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
