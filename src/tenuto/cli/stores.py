"""Opens the store for commands that may remove or replace a model which paused answers need."""

from contextlib import suppress

from tenuto.api.remote.probe import running_server
from tenuto.core.address import configured_address, parse_address
from tenuto.core.errors import TenutoError
from tenuto.store import Store


def open_store() -> Store:
    return Store(paused_on_server=_paused_on_server)


def _paused_on_server() -> list[str]:
    """The model of each answer that this machine's server has paused, in memory or on disk."""
    with suppress(TenutoError):  # those on disk are found without it
        if parse_address(configured_address().url).is_loopback and (url := running_server()):
            from tenuto.api.remote.connection import Connection

            server = Connection(url)
            with server.failures():
                listed = server.call("GET", "/api/generations")["generations"]
                return [one["model"] for one in listed if one["state"] == "paused"]
    return []
