"""`tenuto cp`."""

from typing import Annotated

from typer import Argument


def cp(
    source: Annotated[str, Argument(metavar="SOURCE", help="A name from `tenuto list`.")],
    destination: Annotated[str, Argument(metavar="DESTINATION", help="Its second name.")],
) -> None:
    """Give a model another name. The two share their weights."""
    from tenuto.api.display import Display, printable
    from tenuto.cli.stores import open_store
    from tenuto.core.urls import public

    with Display() as display:
        entry = open_store().copy(source, destination, display)
    print(printable(f"Copied {public(source)} to {entry.name}."))
