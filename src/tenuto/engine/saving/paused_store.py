"""The folder of generations that were paused to disk, and its limits.

Each generation's file is read and written in the background, in the order asked. So the engine
never waits for a disk, and no generation waits while the weights of another's model are hashed.
"""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, TypeAlias

from tenuto.core import forks
from tenuto.core.errors import LimitError, StorageError, TenutoError
from tenuto.core.events import Notice, ignore
from tenuto.core.files import expand, home, writing
from tenuto.core.model import State
from tenuto.core.options import Limits
from tenuto.core.sequence import Sequence
from tenuto.core.units import format_bytes
from tenuto.engine.saving.file import Saved, read_saved, write_saved
from tenuto.engine.saving.origin import Origin

ReportNotice: TypeAlias = Callable[[Notice], None]

KEEP_DAYS = 7
MAX_FILES = 1024

log = logging.getLogger("tenuto.paused")

_write_lock = threading.Lock()  # held from a look at the folder's limits to the end of the write


def _renew_write_lock() -> None:
    """A forked child has none of the threads that may have held the lock."""
    global _write_lock
    _write_lock = threading.Lock()


forks.in_child(_renew_write_lock)


def folder() -> Path:
    """Where paused generations go. Machines that share it can resume each other's."""
    shared = os.environ.get("TENUTO_PAUSED")
    return expand(shared) if shared else home() / "paused"


def list_paused(report: ReportNotice) -> list[Saved]:
    """The generations that are paused on disk, oldest first. `restore` takes their `path`."""
    found = []
    for path in sorted(folder().glob("*.tenuto")):
        try:
            found.append(read_saved(path))
        except StorageError as error:
            report(Notice(str(error)))
    return found


class PausedFile:
    """One generation's file, which stays until the generation ends."""

    def __init__(
        self,
        origin: Callable[[], Origin],
        limits: Limits,
        report: ReportNotice,
        path: Path | None = None,
    ) -> None:
        self.origin = origin
        self.path = path or folder() / f"{time.time_ns():x}-{secrets.token_hex(4)}.tenuto"
        self._limits, self._report = limits, report
        self.wanted = self._used = path is not None  # wanted: the user knows of the file
        self.max_files: float = MAX_FILES  # in the folder, for this one to be added
        self._length: int | None = None  # of the sequence in the file
        self._writing: Future[TenutoError | None] | None = None
        self._lock = threading.RLock()  # a finalizer may submit in the middle of anything
        self._unfinished: list[Future[Any]] = []

    def put(self, sequence: Sequence, state: State | None) -> None:
        self._used = True
        self._writing = self._submit(self._write, sequence, state)

    def wait(self) -> None:
        """Waits until the last `put` is on disk. Raises if it could not be."""
        if self._writing and (error := self._writing.result()):
            raise error

    def fetch(self, deliver: Callable[[State | None], None]) -> None:
        self._submit(lambda: deliver(self._read_state()))

    def read_state(self) -> State | None:
        state: State | None = self._submit(self._read_state).result()
        return state

    def discard(self, *, unfinished: bool) -> None:
        if self._used and not (unfinished and self.wanted):
            self._submit(delete, self.path, "its generation is over")

    def _submit(self, task: Callable[..., Any], *arguments: object) -> "Future[Any]":
        """Runs `task` in the background, after the earlier ones. No thread waits for more."""
        future: Future[Any] = Future()
        with self._lock:
            earlier = self._unfinished.copy()
            self._unfinished.append(future)
        future.add_done_callback(self._unfinished.remove)

        def run() -> None:
            wait(earlier)
            try:
                future.set_result(task(*arguments))
            except Exception as error:
                future.set_exception(error)

        worker = ThreadPoolExecutor(1, "tenuto-paused")  # Python waits for it before it exits
        try:
            worker.submit(run)
        except RuntimeError:  # it is exiting already, and starts no more threads
            run()
        worker.shutdown(wait=False)
        return future

    def _write(self, sequence: Sequence, state: State | None) -> TenutoError | None:
        """Returns a copy of its error, since the traceback would keep the state in memory."""
        try:
            with writing(self.path):
                if state or self._length != len(sequence.tokens) or not self.path.exists():
                    self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    origin = self.origin()  # the first time, this reads all the weights
                    with _write_lock:
                        self._store(origin, sequence, self._within_limits(state))
                    self._length = len(sequence.tokens)
                else:
                    os.utime(self.path)  # it expires after its latest pause
        except TenutoError as error:
            self._report(Notice(f"This generation stays in memory, without its cache. {error}"))
            return copy(error)
        return None

    def _store(self, origin: Origin, sequence: Sequence, state: State | None) -> None:
        """A disk that is too full for the state may still hold the tokens."""
        try:
            write_saved(self.path, origin, sequence, state)
        except StorageError as error:
            if not state:
                raise
            write_saved(self.path, origin, sequence, None)
            self._report(Notice(f"This generation is saved without its cache. {error}"))

    def _within_limits(self, state: State | None) -> State | None:
        others = set(self.path.parent.glob("*.tenuto")) - {self.path}
        sizes = sweep(others, self._report)
        if len(sizes) >= self.max_files and not self.path.exists():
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


def usable_state(saved: Saved, origin: Origin, report: ReportNotice) -> State | None:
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


def sweep(paths: Iterable[Path], report: ReportNotice = ignore) -> list[int]:
    """Deletes the files that have expired. Returns the others' sizes."""
    sizes = []
    for path in paths:
        with suppress(OSError):  # it is another process's, and gone or in use
            stat = path.stat()
            if time.time() - stat.st_mtime < KEEP_DAYS * 86400:
                sizes.append(stat.st_size)
            else:
                path.unlink()
                notice = Notice(f"Deleted {path}, which was paused over {KEEP_DAYS} days ago.")
                log.warning("%s", notice.text)  # `report` reaches another generation's reader
                report(notice)
    return sizes


def delete(path: Path, reason: str) -> None:
    with suppress(OSError):  # it is gone already, or will expire
        path.unlink()
        log.info("Deleted %s, since %s.", path, reason)
