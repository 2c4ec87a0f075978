"""Which API key a server is sent. TENUTO_API_KEY belongs to the server at TENUTO_HOST alone."""

import os

from tenuto.api.remote import probe
from tenuto.core.address import Address, parse_address, unquoted_variable
from tenuto.core.errors import SettingsError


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
    key, host = os.environ.get("TENUTO_API_KEY", ""), unquoted_variable("TENUTO_HOST")
    if not key or _server(parse_address(host)) != _server(address):
        return ""
    # The default address is also Ollama's, so there the server must first say what it is.
    return key if host or probe.is_tenuto(Address()) else ""


def _server(address: Address) -> str:
    """The same for all spellings of one server's address."""
    return address.url.removesuffix("/v1").replace("://localhost:", "://127.0.0.1:")
