"""Looks for a running server. Where there is none, that costs one refused connection."""

import socket

from tenuto.core.address import Address, configured_address, parse_address
from tenuto.core.errors import SettingsError

VERSION_HEADER = "X-Tenuto-Version"

_CONNECT_SECONDS = 0.3
_REPLY_SECONDS = 2.0


def running_server() -> str | None:
    """The URL of the Tenuto server at the configured address. Any other program there is none."""
    try:
        address = parse_address(configured_address().url)
        socket.create_connection((address.host, address.port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError, SettingsError):
        return None
    return address.url if is_tenuto(address) else None


def is_tenuto(address: Address) -> bool:
    """Asks the server, and sends it no key."""
    from http.client import HTTPConnection, HTTPException, HTTPSConnection

    kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
    connection = kind(address.host, address.port, timeout=_REPLY_SECONDS)
    try:
        connection.request("HEAD", f"{address.path}/")
        return VERSION_HEADER in connection.getresponse().headers
    except (OSError, UnicodeError, HTTPException):
        return False
    finally:
        connection.close()
