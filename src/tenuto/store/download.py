"""Downloads files into a folder, resumably. A file gets its name only once it is verified."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import BufferedRandom, BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

from tenuto.core.errors import DownloadError, StorageError
from tenuto.core.events import Progress, Report
from tenuto.core.files import atomic_write
from tenuto.core.units import format_bytes
from tenuto.formats.header import Header
from tenuto.store.http import DownloadSite
from tenuto.store.weights import Recipe

_PROGRESS_STEP_BYTES = 2**20


@dataclass(frozen=True)
class RemoteFile:
    url: str = field(repr=False)  # it may hold credentials
    name: str  # within the folder that it goes to
    identity: str  # equal only for files with the same bytes
    size_bytes: int | None = None
    sha256: str | None = None
    cached: Path | None = None  # another program's copy
    # Writes it to a path, and reports its progress, where plain requests cannot get it.
    fetch: Callable[[Path, Callable[[int], None]], None] | None = None


class DownloadRecipe(Recipe):
    """A GGUF that is downloaded as it is. `tenuto plan` reads only the start of its `files`."""

    header: Header | None = None  # if that has been read already

    def __init__(self, server: DownloadSite, files: Sequence[RemoteFile], **details: Any) -> None:
        super().__init__(identity_of(files), files[0].name, self._download, details)
        self.server, self.files = server, files

    def _download(self, target: Path, scratch: Path, report: Report) -> None:
        download(self.server, self.files, target.parent, report)


def identity_of(files: Sequence[RemoteFile]) -> str:
    return " ".join(file.identity for file in files)


def download(
    server: DownloadSite,
    files: Sequence[RemoteFile],
    folder: Path,
    report: Report,
    *,
    briefly: bool = False,
) -> None:
    """Files that are needed only `briefly` may be symbolic links into another program's cache."""
    task = f"Downloading {server.subject}"
    sizes = [file.size_bytes for file in files if file.size_bytes is not None]
    total_bytes = sum(sizes) if len(sizes) == len(files) else None
    _forget_lost_links(folder)
    missing = sum(file.size_bytes or 0 for file in files if not file.cached)
    missing -= sum(path.lstat().st_size for path in folder.iterdir())
    if missing > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"The disk is too full for {server.subject}: it needs {format_bytes(missing)}, and "
            f"{format_bytes(free)} is free. Free some space, or set TENUTO_HOME to another disk."
        )
    finished_bytes = 0

    def on_progress(file_bytes: int) -> None:
        if finished_bytes + file_bytes != total_bytes:  # that would end the task unverified
            report(Progress(task, finished_bytes + file_bytes, total_bytes))

    for file in files:
        if not (target := folder / file.name).exists():
            target.parent.mkdir(exist_ok=True)
            if not _take_cached(file, target, briefly):
                _fetch(server, file, folder, on_progress)
        finished_bytes += target.stat().st_size
    report(Progress(task, finished_bytes, finished_bytes))


def _forget_lost_links(folder: Path) -> None:
    for path in folder.rglob("*"):
        if not path.exists():
            path.unlink()


def _take_cached(file: RemoteFile, target: Path, briefly: bool) -> bool:
    """Whether there was a sound copy. A link to it takes no room, and a hard one outlives it."""
    if not file.cached:
        return False
    with suppress(OSError), file.cached.open("rb") as content:
        if not _matches(content, file):
            return False
        with suppress(OSError):
            (target.symlink_to if briefly else target.hardlink_to)(file.cached.resolve())
            return True
        content.seek(0)
        with atomic_write(target) as copy:  # it is on another disk
            shutil.copyfileobj(content, copy)
        return True
    return False


def _fetch(
    server: DownloadSite, file: RemoteFile, folder: Path, on_progress: Callable[[int], None]
) -> None:
    partial = folder / f"{file.name}.partial"
    if file.fetch:
        file.fetch(partial, on_progress)
    with partial.open("a+b") as output:
        server.retrying(lambda: _append(server, file, output, on_progress), output.tell)
        output.flush()
        os.fsync(output.fileno())
        intact = _matches(output, file)
    if not intact:
        partial.unlink()
        raise DownloadError(
            f"{file.name} of {server.subject} was damaged on the way: its size or checksum is "
            "wrong. It was deleted; run the command again."
        )
    partial.rename(folder / file.name)


def _matches(content: BufferedReader | BufferedRandom, file: RemoteFile) -> bool:
    if file.size_bytes not in (None, content.seek(0, os.SEEK_END)):
        return False
    content.seek(0)
    return not file.sha256 or hashlib.file_digest(content, "sha256").hexdigest() == file.sha256


def _append(
    server: DownloadSite, file: RemoteFile, output: BinaryIO, on_progress: Callable[[int], None]
) -> None:
    if file.size_bytes is not None and output.tell() >= file.size_bytes:
        return
    start = output.tell() if file.size_bytes else 0  # of unknown size, it may be whole already
    on_progress(start)
    with server.stream(file.url, {"Range": f"bytes={start}-"} if start else {}) as reply:
        if not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-") or not start:
            output.truncate(output.seek(0))  # the server sends it all
        reported = output.tell()
        for chunk in reply.iter_bytes():
            output.write(chunk)
            if file.size_bytes is not None and output.tell() > file.size_bytes:
                return
            if output.tell() - reported >= _PROGRESS_STEP_BYTES:
                on_progress(reported := output.tell())
    if output.tell() < (file.size_bytes or 0):
        raise server.interrupted("the server sent only a part")
