"""The prompt cache's files. Any number of processes share them without a lock.

    prompts/KEY/model.json     whose they are
    prompts/KEY/NAME           "TENUTOPC" | version: u32 | CRC-32 of NAME and data: u32 | data

A file's name follows from its content, so it is written once. It appears whole or fails its
checksum, so nothing waits for an fsync. Its time is that of its latest use.
"""

import json
import logging
import os
import shutil
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tenuto.core.files import MALFORMED, home

VERSION = 1
KEEP_DAYS = 7

_MAGIC = b"TENUTOPC"
_HEAD = struct.Struct("<8sII")
_LABEL = "model.json"
_SPARED_BYTES = 2**30  # of the disk, for its other users
_BETWEEN_SWEEPS = 16  # that share of the limit is written without another look at all files

_log = logging.getLogger("tenuto.prompts")


class Kept(NamedTuple):
    """What is on disk for one model."""

    name: str
    weights: str  # their path
    folder: Path
    size_bytes: int


class PromptFolder:
    """One model's files. `limit_bytes` is for all models'. No method raises."""

    def __init__(self, key: str, name: str, weights: Path, limit_bytes: int) -> None:
        self.path, self.limit_bytes = _root() / key, limit_bytes
        self._name, self._weights = name, weights
        self._room_bytes = 0
        self._has_warned = False

    def names(self) -> set[str]:
        with suppress(OSError):
            return set(os.listdir(self.path))  # noqa: PTH208 - there may be thousands
        return set()

    def read(self, name: str) -> bytes | None:
        """None if it is missing or damaged."""
        with suppress(OSError, struct.error, MemoryError), (self.path / name).open("rb", 0) as file:
            head, data = _HEAD.unpack(file.read(_HEAD.size)), file.read()
            if head == (_MAGIC, VERSION, _checksum(name, data)):
                return data
        self.delete(name)
        return None

    def write(self, name: str, data: bytes | bytearray) -> bool:
        try:
            if not (self._weights.exists() and self._make_room(len(data) + _HEAD.size)):
                return False
            if not (self.path / _LABEL).exists():
                self._create()
            self._write(name, _HEAD.pack(_MAGIC, VERSION, _checksum(name, data)), data)
        except OSError as error:
            if not (self._has_warned or isinstance(error, FileNotFoundError)):  # just cleared
                self._has_warned = True
                _log.warning("Prompts are not kept in %s: %s.", self.path.parent, error.strerror)
            return False
        return True

    def touch(self, name: str) -> bool:
        """Notes a use, and says whether the file is there."""
        with suppress(OSError):
            os.utime(self.path / name)
            return True
        return False

    def delete(self, name: str) -> None:
        with suppress(OSError):
            (self.path / name).unlink()

    def clear(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _make_room(self, size_bytes: int) -> bool:
        if self._room_bytes < size_bytes:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            used_bytes = sum(stat.st_size for _, stat in _files(*_folders()))
            free_bytes = shutil.disk_usage(self.path.parent).free - _SPARED_BYTES
            if (limit_bytes := min(self.limit_bytes, used_bytes + free_bytes)) < size_bytes:
                return False
            self._room_bytes = max(size_bytes, limit_bytes // _BETWEEN_SWEEPS)
            sweep(limit_bytes - self._room_bytes)
        self._room_bytes -= size_bytes
        return True

    def _create(self) -> None:
        for folder in (self.path.parent, self.path):
            folder.mkdir(mode=0o700, exist_ok=True)
        label = {"version": VERSION, "name": self._name, "weights": str(self._weights.resolve())}
        self._write(_LABEL, json.dumps(label).encode())

    def _write(self, name: str, *parts: bytes | bytearray) -> None:
        draft = self.path / f"{os.urandom(8).hex()}.tmp"
        try:
            with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines(parts)
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)


def kept(data_folder: Path | None = None) -> list[Kept]:
    """The largest first."""
    found = []
    for folder in _folders(data_folder):
        name, weights = "unknown", ""
        with suppress(OSError, *MALFORMED):
            label = json.loads((folder / _LABEL).read_bytes())
            name, weights = str(label["name"]), str(label["weights"])
        found.append(Kept(name, weights, folder, sum(stat.st_size for _, stat in _files(folder))))
    return sorted(found, key=lambda one: -one.size_bytes)


def clear(weights: Path | None = None, data_folder: Path | None = None) -> int:
    """Deletes all files, or those for some weights. Returns their size."""
    doomed = [
        one for one in kept(data_folder) if not weights or one.weights == str(weights.resolve())
    ]
    for one in doomed:
        shutil.rmtree(one.folder, ignore_errors=True)
    return sum(one.size_bytes for one in doomed)


def sweep(limit_bytes: float = float("inf")) -> None:
    """Deletes what has expired, and then what was used longest ago."""
    oldest, total_bytes = time.time() - KEEP_DAYS * 86400, 0
    for path, stat in sorted(_files(*_folders()), key=lambda file: -file[1].st_mtime_ns):
        total_bytes += stat.st_size
        if stat.st_mtime < oldest or total_bytes > limit_bytes:
            with suppress(OSError):
                path.unlink()
    for folder in _folders():
        if not any(_files(folder)):
            shutil.rmtree(folder, ignore_errors=True)


def _root(data_folder: Path | None = None) -> Path:
    return (data_folder or home()) / "prompts"


def _folders(data_folder: Path | None = None) -> list[Path]:
    with suppress(OSError):
        return [path for path in _root(data_folder).iterdir() if not path.is_symlink()]
    return []


def _files(*folders: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as files:
            for file in files:
                with suppress(OSError):  # another process has just deleted it
                    if file.name != _LABEL:
                        yield Path(file.path), file.stat()


def _checksum(name: str, data: bytes | bytearray) -> int:
    return zlib.crc32(data, zlib.crc32(name.encode()))
