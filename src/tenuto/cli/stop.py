"""`tenuto stop`."""

from typing import Annotated

from typer import Argument

from tenuto.cli.options import ApiKey
from tenuto.cli.ps import Host


def stop(
    model: Annotated[str, Argument(metavar="MODEL", help="As `tenuto ps` lists it.")],
    host: Host = None,
    api_key: ApiKey = None,
) -> None:
    """Have the server unload a model, once its answers under way have ended."""
    from tenuto.api.remote.connection import Connection

    Connection(host, api_key).call("POST", "/api/generate", {"model": model, "keep_alive": 0})
