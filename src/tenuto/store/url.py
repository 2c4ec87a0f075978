"""A GGUF at a plain URL."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import httpx

from tenuto.core.errors import DownloadError
from tenuto.core.events import Report
from tenuto.core.urls import lacks_query, public
from tenuto.formats.header import shard_names
from tenuto.store.download import RemoteFile, download
from tenuto.store.http import DownloadSite
from tenuto.store.references import Url
from tenuto.store.weights import Recipe


@contextmanager
def url_recipe(url: Url, report: Report) -> Iterator[Recipe]:
    if lacks_query(url.url):
        raise _needs_whole_url(url, "cannot be fetched without its query")

    def explain(reply: httpx.Response) -> DownloadError | None:
        refused = reply.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)
        return _needs_whole_url(url, f"answered {reply.status_code}") if refused else None

    names = shard_names(url.file_name)
    with closing(DownloadSite(url.file_name, explain)) as server:
        probes = [probe(server, shard_url(url, name), name) for name in names]
        files = [file for file, _ in probes]
        yield Recipe(
            identity=" ".join(version for _, version in probes),
            file_name=names[0],
            make=lambda target, _: download(server, files, target.parent, report),
        )


def shard_url(url: Url, name: str) -> str:
    if name == url.file_name:
        return url.url
    ending = len("-00001-of-00002.gguf")
    return url.url.replace(url.file_name[-ending:], name[-ending:])


def probe(server: DownloadSite, url: str, name: str) -> tuple[RemoteFile, str]:
    """The file, and a text that changes when it does, so that two versions are never joined."""
    with server.stream(url, {"Range": "bytes=0-0"}) as reply:  # a signed URL may refuse HEAD
        headers = reply.headers
    if reply.status_code == httpx.codes.PARTIAL_CONTENT:
        size = headers.get("Content-Range", "").rpartition("/")[2]
    else:
        size = "" if "Content-Encoding" in headers else headers.get("Content-Length", "")
    version = headers.get("ETag") or headers.get("Last-Modified")
    file = RemoteFile(url, name, int(size) if size.isdecimal() else None)
    return file, f"{public(url)} {size} {version}"


def _needs_whole_url(url: Url, problem: str) -> DownloadError:
    return DownloadError(
        f"{url} {problem}. Tenuto stores no password or token, so give the whole URL, with one "
        "that is valid: tenuto pull URL --as NAME"
    )
