"""A GGUF at a plain URL."""

import httpx

from tenuto.core.errors import DownloadError, TenutoError
from tenuto.core.events import Report, ignore
from tenuto.core.urls import lacks_query, public
from tenuto.formats.header import shard_names
from tenuto.store.download import DownloadRecipe, RemoteFile
from tenuto.store.http import DownloadSite
from tenuto.store.references import Url


class UrlSite(DownloadSite):
    def __init__(self, url: Url, report: Report = ignore) -> None:
        self._url = url
        if lacks_query(url.url):
            raise self._needs_whole_url("cannot be fetched without its query")
        super().__init__(url.file_name, report)

    def recipe(self) -> DownloadRecipe:
        return DownloadRecipe(self, list(map(self._probe, shard_names(self._url.file_name))))

    def _probe(self, name: str) -> RemoteFile:
        """A shard. Its version is part of its identity, so a resumed download never mixes two."""
        ending = len("-00001-of-00002.gguf")
        url = self._url.url.replace(self._url.file_name[-ending:], name[-ending:])
        with self.stream(url, {"Range": "bytes=0-0"}) as reply:  # a signed URL may refuse HEAD
            headers = reply.headers
        if reply.status_code == httpx.codes.PARTIAL_CONTENT:
            size = headers.get("Content-Range", "").rpartition("/")[2]
        else:
            size = "" if "Content-Encoding" in headers else headers.get("Content-Length", "")
        version = headers.get("ETag") or headers.get("Last-Modified")
        size_bytes = int(size) if size.isdecimal() else None
        return RemoteFile(url, name, f"{public(url)} {size} {version}", size_bytes)

    def _refusal(self, host: str, reply: httpx.Response) -> TenutoError:
        if reply.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            return self._needs_whole_url(f"answered {reply.status_code}")
        return super()._refusal(host, reply)

    def _needs_whole_url(self, problem: str) -> DownloadError:
        return DownloadError(
            f"{self._url} {problem}. Tenuto stores no password or token, so give the whole URL, "
            "with one that is valid: tenuto pull URL --as NAME"
        )
