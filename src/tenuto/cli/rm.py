"""`tenuto rm`."""

from typing import Annotated

from typer import Argument


def rm(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Names from `tenuto list`.")],
) -> None:
    """Remove models. Your own files, and Ollama's and LM Studio's, are never deleted."""
    from tenuto.display import Display, printable
    from tenuto.store import Store
    from tenuto.urls import public

    store = Store()
    for model in models:
        with Display() as display:
            store.remove(model, display)
        print(printable(f"Removed {public(model)}."))
