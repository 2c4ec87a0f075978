"""`tenuto cp`."""

from typing import Annotated

from tenuto.api.display import Display, printable
from tenuto.cli.options import argument
from tenuto.core.urls import public


def command(
    source: Annotated[str, argument("SOURCE", "A name from `tenuto list`.")],
    destination: Annotated[str, argument("DESTINATION", "Its second name.")],
) -> None:
    """Give a model another name. The two share their weights."""
    from tenuto.cli.stores import open_store

    with Display() as display:
        entry = open_store().copy(source, destination, display)
    print(printable(f"Copied {public(source)} to {entry.name}."))
