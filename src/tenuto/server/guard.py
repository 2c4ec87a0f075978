"""Decides, from its headers alone, whether a request is looked at."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tenuto.core.address import Address
from tenuto.server import page
from tenuto.server.apis import error_response
from tenuto.server.config import Config
from tenuto.server.errors import HttpError

_LOCAL_ORIGINS = (
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?",
    r"(app|file|tauri|vscode-webview|vscode-file)://.*",
)
_LOCAL_NAMES = ("localhost", "*.localhost", "*.local", "*.internal")
_HOST = re.compile(r"\[(?P<v6>[0-9a-f:.]+)\](:\d*)?|(?P<name>[^:]*?)\.?(:\d*)?")
_OPEN_PATHS = {"/", "/health", *page.PATHS}
_NO_KEY = "This server needs its API key. Send `Authorization: Bearer KEY`."


def origin_pattern(config: Config) -> str:
    given = _wildcards(origin.rstrip("/") for origin in config.origins)
    return f"(?i){'|'.join((*_LOCAL_ORIGINS, *given))}"


class OriginGuard:
    """A web page can reach loopback, directly (hence Origin) or under its own name (hence Host)."""

    def __init__(self, app: ASGIApp, config: Config) -> None:
        self._app = app
        self._origins = re.compile(origin_pattern(config))
        names = (*_LOCAL_NAMES, socket.gethostname(), *config.hosts)
        self._hosts = re.compile("|".join(_wildcards(names)), re.I)
        self._checks_host = bool(config.hosts) or Address(config.host).is_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        app = error_response(scope["path"], HttpError(403, refusal)) if refusal else self._app
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # HTTP/1.0 may leave the name out, as health checks do. A browser never does.
        if self._checks_host and "host" in headers and not self._knows_host(host):
            return (
                f"This server does not answer to the name {host!r:.80}. "
                "Start it with --allow-host, or set TENUTO_ALLOWED_HOSTS."
            )
        if not (origin is None or self._origins.fullmatch(origin) or self._is_own(origin, host)):
            return (
                f"Pages from {origin!r:.80} may not use this server. "
                "Start it with --allow-origin, or set OLLAMA_ORIGINS."
            )
        return None

    def _is_own(self, origin: str, host: str) -> bool:
        """The page at /ui. Under a name that we do not know, it may be anybody's."""
        return origin in (f"http://{host}", f"https://{host}") and self._knows_host(host)

    def _knows_host(self, host: str) -> bool:
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        try:
            ipaddress.ip_address(match["v6"] or match["name"])  # a number cannot be rebound
        except ValueError:
            return bool(match["name"] and self._hosts.fullmatch(match["name"]))
        return True


class KeyGuard:
    """Asks for the API key."""

    def __init__(self, app: ASGIApp, config: Config) -> None:
        self._app = app
        self._key = config.api_key.strip().encode() if config.api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, app = scope["path"], self._app
        if path not in _OPEN_PATHS and not self._has_key(Headers(scope=scope)):
            app = error_response(path, HttpError(401, _NO_KEY))
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        return not self._key or secrets.compare_digest(given.strip().encode("latin-1"), self._key)


def _wildcards(patterns: Iterable[str]) -> list[str]:
    return [re.escape(pattern).replace(r"\*", ".*") for pattern in patterns]
