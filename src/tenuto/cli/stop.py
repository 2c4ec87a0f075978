"""`tenuto stop`."""

from typing import Annotated

from typer import Argument

from tenuto.cli.ps import Host


def stop(
    model: Annotated[str, Argument(metavar="MODEL", help="As `tenuto ps` lists it.")],
    host: Host = None,
) -> None:
    """Have the server unload a model, once its answers under way have ended."""
    from tenuto.remote.connection import Connection

    Connection(host).call("POST", "/api/generate", {"model": model, "keep_alive": 0})
