"""Requests whose every failure is a `DownloadError` that a user can act on."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Self, TypeVar

import httpx

from tenuto.core.errors import DownloadError, TenutoError
from tenuto.core.events import Notice, Report, ignore
from tenuto.core.files import MALFORMED
from tenuto.core.urls import all_public, public

RETRY_SECONDS = (0.0, 1.0, 3.0)  # the waits between attempts that bring nothing new
_MAX_WAIT_SECONDS = 600  # the hub counts requests in windows of five minutes
_TIMEOUT = httpx.Timeout(120, connect=10)  # a mirror may fetch a file before it sends any of it
_MAX_REPLY_BYTES = 2**26

_T = TypeVar("_T")
_requesting = ContextVar("requesting", default=False)


def _hide_credentials(record: logging.LogRecord) -> bool:
    """httpx logs each URL whole. Only the lines about this module's requests are changed."""
    if _requesting.get():
        record.msg, record.args = all_public(record.getMessage()), ()
    return True


logging.getLogger("httpx").addFilter(_hide_credentials)


class InterruptedDownloadError(DownloadError):
    """A connection broke or a server was busy. Trying again may help."""

    wait_seconds = 0  # that the server has asked for


class DownloadSite:
    """The server that `subject` comes from. A `with` block closes its connections."""

    def __init__(
        self,
        subject: str,
        report: Report = ignore,
        auth: httpx.Auth | None = None,
        headers: Mapping[str, str] = {},
    ) -> None:
        self.subject, self.report, self._headers = subject, report, dict(headers)
        try:
            self._client = httpx.Client(
                auth=auth,
                headers={"User-Agent": "tenuto", "Accept-Encoding": "identity"},
                timeout=_TIMEOUT,
                follow_redirects=True,
            )
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            raise DownloadError(
                f"Cannot use the proxy or certificate settings ({error}). "
                "Check HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    @contextmanager
    def stream(self, url: str, headers: Mapping[str, str] = {}) -> Iterator[httpx.Response]:
        """A successful GET. httpx drops the credentials when a redirect leads to another host."""
        host = "the server"
        try:
            host = httpx.URL(url).netloc.decode()
            with closing(self._get(url, self._headers | dict(headers))) as reply:
                if not reply.is_success:
                    raise self._refusal(host, reply)
                yield reply
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError):
            raise DownloadError(
                f"{public(url)!r:.200} is not a valid http(s) address. Check it, and write any "
                "/, ? or # in a password as %2F, %3F or %23."
            ) from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise self._unreachable(host, error) from error
        except httpx.HTTPError as error:
            raise self.interrupted(str(error).rstrip(".") or type(error).__name__) from error

    def read(self, url: str, headers: Mapping[str, str] = {}) -> bytes:
        def attempt() -> bytes:
            body = bytearray()
            with self.stream(url, headers) as reply:
                for chunk in reply.iter_bytes():
                    body += chunk
                    if len(body) > _MAX_REPLY_BYTES:
                        raise DownloadError(
                            f"The answer about {self.subject} has no end. Check the server."
                        )
            return bytes(body)

        return self.retrying(attempt)

    def retrying(self, attempt: Callable[[], _T], progress: Callable[[], int] = int) -> _T:
        """Tries again after an interruption, for as long as attempts raise the `progress`."""
        furthest, waits = progress(), list(RETRY_SECONDS)
        while True:
            try:
                return attempt()
            except InterruptedDownloadError as error:
                if progress() > furthest:
                    furthest, waits = progress(), list(RETRY_SECONDS)
                if not waits or error.wait_seconds > _MAX_WAIT_SECONDS:
                    raise
                if seconds := error.wait_seconds:
                    self.report(Notice(f"The server limits downloads. Waiting {seconds} seconds."))
                time.sleep(max(seconds, waits.pop(0)))

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """For a block that takes a reply apart, and fails if it has another shape."""
        try:
            yield
        except MALFORMED as error:
            raise DownloadError(
                f"The server's answer about {self.subject} makes no sense. "
                "Check its address, and whether a proxy or a login page is in the way."
            ) from error

    def interrupted(self, cause: str) -> InterruptedDownloadError:
        return InterruptedDownloadError(
            f"The download of {self.subject} broke off ({cause}). "
            "Run the command again: it goes on from there."
        )

    def _unreachable(self, host: str, error: Exception) -> DownloadError:
        return DownloadError(
            f"Cannot reach {host} to get {self.subject} ({error}). Check the network and any "
            "proxy; `tenuto list` shows the models that run offline."
        )

    def _get(self, url: str, headers: Mapping[str, str]) -> httpx.Response:
        before = _requesting.set(True)
        try:
            request = self._client.build_request("GET", url, headers=headers)
            return self._client.send(request, stream=True)
        finally:
            _requesting.reset(before)

    def _refusal(self, host: str, reply: httpx.Response) -> TenutoError:
        """The error for a failed request. A subclass words those that it knows better."""
        status = f"{reply.status_code} {httpx.codes.get_reason_phrase(reply.status_code)}".strip()
        problem = f"{host} answered {status} for {self.subject}."
        if reply.is_server_error or reply.status_code == httpx.codes.TOO_MANY_REQUESTS:
            seconds = _wait_seconds(reply)
            later = f"in {seconds} seconds" if seconds else "later"
            error = InterruptedDownloadError(f"{problem} Try again {later}.")
            error.wait_seconds = seconds
            return error
        return DownloadError(f"{problem} Check the name or address, and that you have access.")


def _wait_seconds(reply: httpx.Response) -> int:
    """From Retry-After, or from the hub's `RateLimit: "api";r=0;t=55`."""
    given = re.fullmatch(r"(\d{1,9})", reply.headers.get("Retry-After", ""))
    given = given or re.search(r";\s*r=0;\s*t=(\d{1,9})", reply.headers.get("RateLimit", ""))
    return int(given[1]) if given else 0
