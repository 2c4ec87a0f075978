"""`tenuto show`."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from tenuto.cli.options import Json


def show(
    model: Annotated[str, Argument(metavar="MODEL", help="A name from `tenuto list`, or a file.")],
    template: Annotated[bool, Option("--template", help="Print only its chat template.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a model on this machine is, and where it is."""
    from tenuto.display import printable
    from tenuto.errors import TemplateError
    from tenuto.header import read_header
    from tenuto.store import Store
    from tenuto.store.summary import describe

    store = Store()
    entry = store.find(model)
    if entry is None:
        raise store.not_here(model)
    facts = describe(entry, read_header(entry.path))
    if as_json:
        print(json.dumps(facts, indent=2))
    elif not template:
        print(printable(_as_text(facts)))
    elif facts["template"]:
        print(printable(str(facts["template"])))
    else:
        raise TemplateError(f"{entry.name} has no template. Add one with `tenuto pull --template`.")


def _as_text(facts: dict[str, Any]) -> str:
    from tenuto.units import format_bytes

    lines = {
        "name": facts["name"],
        "architecture": facts["architecture"],
        "parameters": facts["parameter_size"],
        "quantization": facts["quantization"],
        "size": format_bytes(facts["size_bytes"]),
        "context length": facts["context_length"],
        "default context": facts["context"],
        "template": facts["template_source"] or "none",
        "system": facts["system"],
        **{name: json.dumps(value) for name, value in facts["parameters"].items()},
        "source": facts["source"],
        "path": "\n".join(facts["paths"]),
    }
    width = max(map(len, lines)) + 2
    return "\n".join(
        label.ljust(width) + str(value).replace("\n", "\n" + " " * width)
        for label, value in lines.items()
        if value is not None
    )
