"""`tenuto stop`."""

from typing import Annotated

from tenuto.cli.options import ApiKey, Host, argument


def command(
    model: Annotated[str, argument("MODEL", "As `tenuto ps` lists it.")],
    host: Host = None,
    api_key: ApiKey = None,
) -> None:
    """Have the server unload a model, once its answers under way have ended."""
    from tenuto.api.remote.connection import Connection

    Connection(host, api_key).call("POST", "/api/generate", {"model": model, "keep_alive": 0})
