"""`tenuto rm`."""

from typing import Annotated

from tenuto.api.display import Display, printable
from tenuto.cli.options import argument, option
from tenuto.core.urls import public


def command(
    models: Annotated[list[str], argument("MODEL...", "Names from `tenuto list`.")],
    force: Annotated[
        bool, option("--force -f", "Also remove a model that paused answers need.")
    ] = False,
) -> None:
    """Remove models. Your own files, and Ollama's and LM Studio's, are never deleted."""
    from tenuto.cli.stores import open_store
    from tenuto.store.paused import NeededError

    store = open_store()
    for model in models:
        try:
            with Display() as display:
                store.remove(model, display, force=force)
        except NeededError as error:
            raise NeededError(f"{error} Or add --force.") from None
        print(printable(f"Removed {public(model)}."))
