"""Requests to one server. Every failure is a `TenutoError`, and none waits on a dead server."""

import json
import os
import socket
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from typing import Any, Self

import httpx

from tenuto import __version__
from tenuto.api.remote import ServerError, probe
from tenuto.api.remote.probe import VERSION_HEADER
from tenuto.api.remote.threads import in_background
from tenuto.core import checks, forks
from tenuto.core.address import Address, configured_address, parse_address, unquoted_variable
from tenuto.core.errors import (
    DownloadError,
    LimitError,
    ModelNotFoundError,
    SettingsError,
    TenutoError,
)
from tenuto.core.files import MALFORMED
from tenuto.formats import wire

SILENCE_SECONDS = 30.0  # ten of the server's heartbeats
CHECK_SECONDS = 5.0

_CONNECT_SECONDS = 10.0
_REFUSALS = {400: SettingsError, 404: ModelNotFoundError, 429: LimitError, 503: LimitError}


class Connection:
    """Any number of threads may share it."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        if not isinstance(url, str | None):
            raise checks.invalid("url", url, "an address such as http://127.0.0.1:11434")
        self.url = (configured_address() if url is None else parse_address(url)).url
        self.address = parse_address(self.url)
        self.owner = forks.OwningProcess()  # a fork would read its parent's replies
        direct, key = self.address.is_loopback, authorization(self.address, api_key)
        try:
            self._http = httpx.Client(
                headers={"User-Agent": f"tenuto/{__version__}", **key},
                timeout=httpx.Timeout(SILENCE_SECONDS, connect=_CONNECT_SECONDS),
                limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
                trust_env=not direct,
                verify=not direct or self.address.scheme == "https",  # reading roots takes a while
            )
        except (ImportError, ValueError, OSError) as error:
            raise ServerError(
                f"Cannot use the proxy or certificate settings ({error}). "
                "Check HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE."
            ) from error
        weakref.finalize(self, self._http.close).atexit = False

    @classmethod
    def to_tenuto(cls, url: str | None, api_key: str | None) -> Self:
        """The URL may be the one that OpenAI's clients are given."""
        root = url.rstrip("/").removesuffix("/v1") if isinstance(url, str) else url
        connection = cls(root, api_key)
        if VERSION_HEADER not in connection.greeting().headers:
            raise ServerError(
                f"The program at {connection.url} is not a Tenuto server. "
                "Start `tenuto serve`, with --port if that one is taken, and give its address."
            )
        return connection

    def greeting(self) -> httpx.Response:
        """What the server says at its root, with whatever status."""
        with self.failures():
            return self._http.get(f"{self.url}/")

    def call(self, method: str, path: str, body: object = None) -> Any:
        with self.failures():
            return json.loads(self.read(method, path, body))

    def read(self, method: str, path: str, body: object = None) -> bytes:
        with self.failures(), closing(self.open(method, path, body)) as response:
            return response.read()

    def open(
        self, method: str, path: str, body: object = None, silence_seconds: float | None = None
    ) -> httpx.Response:
        """A successful reply, whose body is yet to be read. The caller closes it."""
        self.owner.check()
        with self.failures():
            request = self._http.build_request(
                method,
                self.url + path,
                content=None if body is None else json.dumps(body),
                headers={"Content-Type": "application/json"},
                timeout=httpx.Timeout(SILENCE_SECONDS, connect=_CONNECT_SECONDS, read=None),
            )
            response = self._send(request)
            request.extensions["timeout"]["read"] = silence_seconds or SILENCE_SECONDS
            if response.is_success:
                return response
            with closing(response):
                raise self._refusal(path, response.status_code, response.read())

    def lines(self, response: httpx.Response) -> Iterator[bytes]:
        """The lines that are not blank. httpx would also break at Unicode's other separators."""
        with self.failures(), closing(response):
            rest = b""
            for data in response.iter_bytes():
                *whole, rest = (rest + data).split(b"\n")
                yield from filter(None, map(bytes.strip, whole))
            yield from filter(None, [rest.strip()])

    @contextmanager
    def failures(self) -> Iterator[None]:
        """For a block that talks to the server, or takes apart what it said."""
        try:
            yield
        except TenutoError:
            raise
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise ServerError(
                f"No server answers at {self.url} ({error}). "
                "Start one with `tenuto serve`, or check the address."
            ) from error
        except httpx.TimeoutException as error:
            raise self.lost("it has fallen silent") from error
        except httpx.HTTPError as error:
            raise self.lost("the connection broke") from error
        except (httpx.InvalidURL, UnicodeEncodeError) as error:
            raise SettingsError(f"{self.url!r:.200} is not a valid address. Check it.") from error
        except MALFORMED as error:
            raise ServerError(
                f"The answer of the server at {self.url} makes no sense. "
                "Check its address and version, and whether a proxy is in the way."
            ) from error

    def lost(self, cause: str) -> ServerError:
        return ServerError(
            f"The server at {self.url} was lost: {cause}. Check that it runs, and ask again."
        )

    def _send(self, request: httpx.Request) -> httpx.Response:
        """Loading a model may take any time, so this waits while the server shows signs of life."""
        sent = in_background(lambda: self._http.send(request, stream=True))
        try:
            while not wait([sent], CHECK_SECONDS).done:
                self.greeting()
        except BaseException:
            sent.add_done_callback(_discard)
            raise
        return sent.result()

    def _refusal(self, path: str, status: int, data: bytes) -> TenutoError:
        if status == httpx.codes.UNAUTHORIZED:
            return ServerError(
                f"The server at {self.url} needs its API key. {how_to_give_key(self.url)}"
            )
        record: Any = None
        with suppress(ValueError):
            record = json.loads(data)
        match record:
            case {"error": str(), "kind": str()}:
                return wire.decode_error(record)
            case {"error": str(message) | {"message": str(message)}}:
                otherwise = DownloadError if path == "/api/pull" else ServerError
                return _REFUSALS.get(status, otherwise)(message)
        return ServerError(
            f"The server at {self.url} answered {status} {httpx.codes.get_reason_phrase(status)}. "
            "Check its address."
        )


def hang_up(response: httpx.Response) -> None:
    """Ends a response from any thread. Unlike `close`, this wakes the thread that reads it."""
    with suppress(OSError):
        if not response.is_closed:
            response.extensions["network_stream"].get_extra_info("socket").shutdown(
                socket.SHUT_RDWR
            )


def _discard(sent: "Future[httpx.Response]") -> None:
    """A reply that nobody waits for any more. The server cancels it when it is closed."""
    if not sent.exception():
        sent.result().close()


def authorization(address: Address, api_key: str | None) -> dict[str, str]:
    """The headers for a server. `api_key` was given for this one, and comes first."""
    key = (api_key or _configured_key(address)).strip()
    if not (key.isascii() and key.isprintable()):
        raise SettingsError("The API key holds characters that no header can. Check it.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def how_to_give_key(url: str) -> str:
    return (
        "Give it with --api-key (in Python, api_key=), or set TENUTO_API_KEY to it and "
        f"TENUTO_HOST to {url}."
    )


def _configured_key(address: Address) -> str:
    """TENUTO_API_KEY belongs to the server at TENUTO_HOST alone."""
    key, host = os.environ.get("TENUTO_API_KEY", ""), unquoted_variable("TENUTO_HOST")
    if not key or _server(parse_address(host)) != _server(address):
        return ""
    # The default address is also Ollama's, so there the server must first say what it is.
    return key if host or probe.is_tenuto(Address()) else ""


def _server(address: Address) -> str:
    """The same for all spellings of one server's address."""
    return address.url.removesuffix("/v1").replace("://localhost:", "://127.0.0.1:")
