"""The folder of generations that were paused to disk, and its limits.

One thread does all reading and writing, in the order asked, so the engine never waits for a disk.
"""

import os
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, TypeAlias

from tenuto.errors import LimitError, StorageError, TenutoError
from tenuto.events import Notice
from tenuto.files import expand, home, writing
from tenuto.model import State
from tenuto.options import Limits
from tenuto.saving.file import Saved, read_saved, write_saved
from tenuto.saving.origin import Origin
from tenuto.sequence import Sequence
from tenuto.units import format_bytes

Tell: TypeAlias = Callable[[Notice], None]

KEEP_DAYS = 7
MAX_FILES = 1024

_disk = ThreadPoolExecutor(1, "tenuto-shelf")


def folder() -> Path:
    """Machines that share it can resume each other's generations."""
    shared = os.environ.get("TENUTO_PAUSED")
    return expand(shared) if shared else home() / "paused"


def paused(report: Tell) -> list[Saved]:
    """The generations that are paused on disk, oldest first. `restore` takes their `path`."""
    found = []
    for path in sorted(folder().glob("*.tenuto")):
        try:
            found.append(read_saved(path))
        except StorageError as error:
            report(Notice(str(error)))
    return found


class DiskShelf:
    """One generation's file, which stays until the generation ends."""

    def __init__(
        self, origin: Callable[[], Origin], limits: Limits, report: Tell, path: Path | None = None
    ) -> None:
        self.origin = origin
        self.path = path or folder() / f"{time.time_ns():x}-{secrets.token_hex(4)}.tenuto"
        self._limits, self._report = limits, report
        self.wanted = self._used = path is not None  # wanted: the user knows of the file
        self._length: int | None = None  # of the sequence in the file
        self._writing: Future[TenutoError | None] | None = None

    def put(self, sequence: Sequence, state: State | None) -> None:
        self._used = True
        self._writing = _later(self._write, sequence, state)

    def wait(self) -> None:
        """Until the last `put` is on disk. Raises if it could not be."""
        if self._writing and (error := self._writing.result()):
            raise error

    def fetch(self, deliver: Callable[[State | None], None]) -> None:
        _later(lambda: deliver(self._read_state()))

    def read_state(self) -> State | None:
        state: State | None = _later(self._read_state).result()
        return state

    def discard(self, *, unfinished: bool) -> None:
        if self._used and not (unfinished and self.wanted):
            _later(self.path.unlink, True)

    def _write(self, sequence: Sequence, state: State | None) -> TenutoError | None:
        """Returns a copy of its error, since the traceback would keep the state in memory."""
        try:
            with writing(self.path):
                if state or self._length != len(sequence.tokens) or not self.path.exists():
                    self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    self._store(sequence, self._within_limits(state))
                    self._length = len(sequence.tokens)
        except TenutoError as error:
            self._report(Notice(f"This generation stays in memory, without its cache. {error}"))
            return copy(error)
        return None

    def _store(self, sequence: Sequence, state: State | None) -> None:
        """A disk that is too full for the state may still hold the tokens."""
        origin = self.origin()
        try:
            write_saved(self.path, origin, sequence, state)
        except StorageError as error:
            if not state:
                raise
            write_saved(self.path, origin, sequence, None)
            self._report(Notice(f"This generation is saved without its cache. {error}"))

    def _within_limits(self, state: State | None) -> State | None:
        sizes = _sweep(self.path, self._report)
        if len(sizes) >= MAX_FILES:
            raise LimitError(
                f"{len(sizes)} generations are paused in {self.path.parent}, which is the limit. "
                "Restore some, or delete their files."
            )
        limit_bytes = self._limits.pause_disk_bytes
        if state and sum(sizes) + len(state.data) > limit_bytes:
            self._report(
                Notice(
                    f"Paused generations may take {format_bytes(limit_bytes)} of disk "
                    "(pause_disk_limit), so this one is saved without its cache. "
                    "It will resume by computing its tokens again."
                )
            )
            return None
        return state

    def _read_state(self) -> State | None:
        if self._length is None:
            return None
        try:
            return usable_state(read_saved(self.path), self.origin(), self._report)
        except (TenutoError, MemoryError) as error:
            self._report(Notice(f"Resuming by computing the tokens again. {error}"))
            return None


def usable_state(saved: Saved, origin: Origin, report: Tell) -> State | None:
    """The saved state if it is whole and ours to use. Otherwise says why it is not."""
    if not saved.origin.computes_like(origin):
        report(
            Notice(
                "This generation was saved by another version, processor or configuration. Its "
                "tokens are computed again, and the rest may differ from an unbroken run."
            )
        )
        return None
    state = saved.read_state()
    if saved.has_state and not state:
        report(Notice(f"The cache in {saved.path} is damaged, so its tokens are computed again."))
    return state


def _sweep(own: Path, report: Tell) -> list[int]:
    """Deletes what has expired. Returns the others' sizes."""
    sizes = []
    for path in set(own.parent.glob("*.tenuto")) - {own}:
        with suppress(OSError):  # it is another process's, and gone or in use
            stat = path.stat()
            if time.time() - stat.st_mtime < KEEP_DAYS * 86400:
                sizes.append(stat.st_size)
            else:
                path.unlink()
                report(Notice(f"Deleted {path}, which was paused over {KEEP_DAYS} days ago."))
    return sizes


def _later(task: Callable[..., Any], *arguments: object) -> "Future[Any]":
    """While Python exits there are no more threads, and the task runs at once."""
    with suppress(RuntimeError):
        return _disk.submit(task, *arguments)
    future: Future[Any] = Future()
    try:
        future.set_result(task(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future
