"""`tenuto cache`."""

from typing import Annotated

from tenuto.cli.layout import print_report, table
from tenuto.cli.options import ApiKey, Json, option
from tenuto.core.units import format_bytes


def command(
    clear: Annotated[bool, option("--clear", "Delete it, also in a running server.")] = False,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """Show or clear the prompts that are kept on disk."""
    from tenuto.engine.prompts import folder

    kept = folder.kept()
    listed = {"models": [{"name": one.name, "size": one.size_bytes} for one in kept]}
    if clear:
        folder.clear()
        _clear_on_server(api_key)
        text = f"Deleted {format_bytes(sum(one.size_bytes for one in kept))} of prompts."
    else:
        text = table(
            [("MODEL", "SIZE"), *((one.name, format_bytes(one.size_bytes)) for one in kept)]
        )
    print_report(as_json, listed, text)


def _clear_on_server(api_key: str | None) -> None:
    """It would otherwise write what it has in memory."""
    from tenuto.api.remote.connection import Connection
    from tenuto.api.remote.probe import running_server

    if url := running_server():
        Connection(url, api_key).call("DELETE", "/api/prompt-cache")
