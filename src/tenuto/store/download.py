"""Downloads files into a folder, resumably. A file gets its name only once it is verified."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from tenuto.core.errors import DownloadError, StorageError
from tenuto.core.events import Progress, Report
from tenuto.core.units import format_bytes
from tenuto.store.http import DownloadSite, InterruptedDownloadError
from tenuto.store.weights import Recipe

RETRY_SECONDS = (0.0, 1.0, 3.0)  # the waits between attempts that bring nothing new
_PROGRESS_STEP_BYTES = 2**20


@dataclass(frozen=True)
class RemoteFile:
    url: str = field(repr=False)  # it may hold credentials
    name: str  # within the folder that it goes to
    size_bytes: int | None = None
    sha256: str | None = None


class DownloadRecipe(Recipe):
    """A GGUF that is downloaded as it is. `tenuto plan` reads only the start of its `files`."""

    def __init__(
        self, server: DownloadSite, files: Sequence[RemoteFile], identity: str, **details: Any
    ) -> None:
        super().__init__(identity, files[0].name, self._download, details)
        self.server, self.files = server, files

    def _download(self, target: Path, scratch: Path, report: Report) -> None:
        download(self.server, self.files, target.parent, report)


def download(
    server: DownloadSite, files: Sequence[RemoteFile], folder: Path, report: Report
) -> None:
    task = f"Downloading {server.subject}"
    sizes = [file.size_bytes for file in files if file.size_bytes is not None]
    total_bytes = sum(sizes) if len(sizes) == len(files) else None
    missing = sum(sizes) - sum(path.stat().st_size for path in folder.iterdir())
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
        if not (folder / file.name).exists():
            _fetch(server, file, folder, on_progress)
        finished_bytes += (folder / file.name).stat().st_size
    report(Progress(task, finished_bytes, finished_bytes))


def _fetch(
    server: DownloadSite, file: RemoteFile, folder: Path, on_progress: Callable[[int], None]
) -> None:
    partial = folder / f"{file.name}.partial"
    partial.parent.mkdir(exist_ok=True)
    with partial.open("a+b") as output:
        _fill(server, file, output, on_progress)
        output.flush()
        os.fsync(output.fileno())
        intact = file.size_bytes in (None, output.tell())
        if intact and file.sha256:
            output.seek(0)
            intact = hashlib.file_digest(output, "sha256").hexdigest() == file.sha256
    if not intact:
        partial.unlink()
        raise DownloadError(
            f"{file.name} of {server.subject} was damaged on the way: its size or checksum is "
            "wrong. It was deleted; run the command again."
        )
    partial.rename(folder / file.name)


def _fill(
    server: DownloadSite, file: RemoteFile, output: BinaryIO, on_progress: Callable[[int], None]
) -> None:
    """Downloads the rest of a file, retrying for as long as attempts make progress."""
    furthest, waits = output.tell(), list(RETRY_SECONDS)
    while file.size_bytes is None or output.tell() < file.size_bytes:
        try:
            return _append(server, file, output, on_progress)
        except InterruptedDownloadError:
            if output.tell() > furthest:
                furthest, waits = output.tell(), list(RETRY_SECONDS)
            if not waits:
                raise
            time.sleep(waits.pop(0))
    return None


def _append(
    server: DownloadSite, file: RemoteFile, output: BinaryIO, on_progress: Callable[[int], None]
) -> None:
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
