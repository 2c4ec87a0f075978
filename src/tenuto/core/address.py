"""Where a server listens, and so where its clients look for it."""

import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from tenuto.core.errors import SettingsError
from tenuto.core.urls import public

DEFAULT_PORT = 11434

_PORTS = {"http": 80, "https": 443}
_LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True, slots=True)
class Address:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    scheme: str = "http"
    path: str = ""

    @property
    def url(self) -> str:
        """For a client. A server that listens everywhere is found on loopback."""
        host = _LOOPBACKS.get(self.host, self.host)
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{self.port}{self.path}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    """`host`, `host:port`, `:port` or a URL. As in Ollama, a scheme brings its own usual port."""
    scheme, _, rest = text.strip().rpartition("://")
    if rest.count(":") > 1 and not rest.startswith("["):
        rest = f"[{rest}]"
    try:
        parts = urlsplit(f"//{rest}")
        usual = _PORTS[scheme.lower()] if scheme else default_port
        port = usual if parts.port is None else parts.port
    except (ValueError, KeyError):
        shown = public(f"{scheme}://{text.rpartition('://')[2]}").removeprefix("://")
        raise SettingsError(
            f"{shown!r:.80} is not a server's address. Give one such as 127.0.0.1:11434."
        ) from None
    host = parts.hostname or "127.0.0.1"
    return Address(host, port, scheme.lower() or "http", parts.path.rstrip("/"))


def configured_address(environment: Mapping[str, str] = os.environ) -> Address:
    return parse_address(variable("HOST", environment) or "")


def variable(name: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """TENUTO_<name>, else OLLAMA_<name>."""
    values = (unquoted_variable(f"{prefix}_{name}", environment) for prefix in ("TENUTO", "OLLAMA"))
    return next(filter(None, values), None)


def unquoted_variable(name: str, environment: Mapping[str, str] = os.environ) -> str:
    """Without the quotes that a service file may have left."""
    return environment.get(name, "").strip().strip("\"'")
