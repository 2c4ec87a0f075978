"""`tenuto create`."""

from contextlib import chdir
from typing import Annotated

from tenuto.api.display import Display, printable
from tenuto.cli.options import argument, option
from tenuto.core.files import expand, read_text
from tenuto.core.pasted import unfenced


def command(
    name: Annotated[str, argument("NAME", "The new model's name.")],
    file: Annotated[
        str, option("--file -f FILE", "A Modelfile, as Ollama reads it.")
    ] = "Modelfile",
    quant: Annotated[
        str | None, option("--quantize --quant -q NAME", "The build to convert to.")
    ] = None,
) -> None:
    """Make a model from another, with its own system prompt, parameters and messages."""
    from tenuto.cli.stores import open_store
    from tenuto.store.modelfile import parse_modelfile

    store, text = open_store(), unfenced(read_text(file))
    with Display() as display, chdir(expand(file).parent):  # where a path in FROM starts
        modelfile = parse_modelfile(text, display)
        entry = store.create(
            name, modelfile.base, modelfile.definition, quant=quant, report=display
        )
    print(printable(f"Ready: tenuto run {entry.name}"))
