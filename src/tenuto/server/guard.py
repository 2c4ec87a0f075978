"""Refuses a request by its headers alone: a foreign origin or host name, or a missing key."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Iterable

from starlette.datastructures import Headers

from tenuto.core.address import Address
from tenuto.server import page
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


class Guard:
    """A web page can reach loopback, directly (hence Origin) or under its own name (hence Host)."""

    def __init__(self, config: Config) -> None:
        given = _wildcards(origin.rstrip("/") for origin in config.origins)
        self.origins = re.compile(f"(?i){'|'.join((*_LOCAL_ORIGINS, *given))}")
        names = (*_LOCAL_NAMES, socket.gethostname(), *config.hosts)
        self._hosts = re.compile("|".join(_wildcards(names)), re.I)
        self._checks_host = bool(config.hosts) or Address(config.host).is_loopback
        self._key = config.api_key.strip().encode() if config.api_key else None

    def check_origin(self, headers: Headers) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # HTTP/1.0 may leave the name out, as health checks do. A browser never does.
        if self._checks_host and "host" in headers and not self._knows_host(host):
            problem = f"This server does not answer to the name {host!r:.80}."
            raise HttpError(
                403, f"{problem} Start it with --allow-host, or set TENUTO_ALLOWED_HOSTS."
            )
        if not (origin is None or self.origins.fullmatch(origin) or self._is_own(origin, host)):
            problem = f"Pages from {origin!r:.80} may not use this server."
            raise HttpError(403, f"{problem} Start it with --allow-origin, or set OLLAMA_ORIGINS.")

    def check_key(self, path: str, headers: Headers) -> None:
        if self._key and path not in _OPEN_PATHS:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = token if scheme.lower() == "bearer" else headers.get("x-api-key", "")
            if not secrets.compare_digest(given.strip().encode("latin-1"), self._key):
                raise HttpError(401, _NO_KEY)

    def _is_own(self, origin: str, host: str) -> bool:
        """Whether it is our page at /ui. Under an unknown host name, it may be anybody's."""
        return origin in (f"http://{host}", f"https://{host}") and self._knows_host(host)

    def _knows_host(self, host: str) -> bool:
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        try:
            ipaddress.ip_address(match["v6"] or match["name"])  # a number cannot be rebound
        except ValueError:
            return bool(match["name"] and self._hosts.fullmatch(match["name"]))
        return True


def _wildcards(patterns: Iterable[str]) -> list[str]:
    return [re.escape(pattern).replace(r"\*", ".*") for pattern in patterns]
