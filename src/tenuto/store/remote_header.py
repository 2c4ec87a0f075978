"""The header of a file that is still on its server."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from tenuto.backend.unsupported import check_architecture, check_is_model
from tenuto.core.errors import DownloadError, ModelFileError
from tenuto.core.events import Progress, Report
from tenuto.formats.header import Header, read_header
from tenuto.store.download import RemoteFile
from tenuto.store.http import DownloadSite

_FIRST_BYTES = 2**18
_MOST_BYTES = 2**27


def remote_header(server: DownloadSite, files: Sequence[RemoteFile], report: Report) -> Header:
    """Of a GGUF, given all its shards. It has no paths."""
    task = f"Reading the header of {server.subject}"

    def tell(*, done: bool = False) -> None:
        fetched_bytes = sum(len(file.fetched) for file in opened.values())
        report(Progress(task, fetched_bytes, fetched_bytes if done else None))

    opened = {Path(file.name): RemoteStart(server, file, _FIRST_BYTES, tell) for file in files}
    header = replace(read_header(Path(files[0].name), opened), paths=())
    tell(done=True)
    return header


def check_runs(header: Header, name: str) -> None:
    """Spares the download of what no load would accept."""
    check_is_model(header, name)
    check_architecture(header, name)


@dataclass
class RemoteStart:
    """A remote file whose header is read. The length of that is unknown, so whenever more is
    needed, at least twice as much is fetched."""

    server: DownloadSite
    file: RemoteFile
    first_bytes: int = 0
    on_fetch: Callable[[], None] = lambda: None
    fetched: bytes = b""
    position: int = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            if self.file.size_bytes is None or self.file.size_bytes < 1:
                raise DownloadError(
                    f"The server gives no size for {self.file.name}. Pull it, and plan then."
                )
            offset += self.file.size_bytes
        self.position = offset
        return self.position

    def read(self, size_bytes: int) -> bytes:
        start, end = self.position, self.position + size_bytes
        if end > len(self.fetched):
            limit = min(self.file.size_bytes or end, _MOST_BYTES)
            if end > limit:
                raise ModelFileError(
                    f"{self.file.name} is cut off or damaged. Choose another repository."
                )
            wanted = min(limit, max(end, 2 * len(self.fetched), self.first_bytes))
            self.fetched += _read_range(self.server, self.file, len(self.fetched), wanted)
            self.on_fetch()
        self.position = end
        return self.fetched[start:end]


def _read_range(server: DownloadSite, file: RemoteFile, start: int, end: int) -> bytes:
    """Bytes `start` to `end` of a file, even from a server that ignores ranges."""
    if file.cached:
        with file.cached.open("rb") as cached:
            cached.seek(start)
            return cached.read(end - start)
    return server.retrying(lambda: _fetch_range(server, file, start, end))


def _fetch_range(server: DownloadSite, file: RemoteFile, start: int, end: int) -> bytes:
    data = bytearray()
    with server.stream(file.url, {"Range": f"bytes={start}-{end - 1}"}) as reply:
        offset = start if reply.status_code == httpx.codes.PARTIAL_CONTENT else 0
        for chunk in reply.iter_bytes():
            data += chunk
            if offset + len(data) >= end:
                return bytes(data[start - offset : end - offset])
    raise server.interrupted("the server sent only a part")
