"""`tenuto pull`."""

from typing import Annotated

from typer import Argument, Option


def pull(
    ref: Annotated[
        str,
        Argument(
            metavar="REF",
            help="A name such as smollm2:360m, a repository such as org/repo:Q4_K_M, "
            "a GGUF file or URL, a folder of safetensors, or a team file.",
        ),
    ],
    quant: Annotated[
        str | None,
        Option("--quant", metavar="NAME", help="The build to choose or convert to, such as Q4_0."),
    ] = None,
    name: Annotated[
        str | None, Option("--as", metavar="NAME", help="Store it under this name.")
    ] = None,
    template: Annotated[
        str | None,
        Option(
            "--template", metavar="FILE", help="A Jinja chat template to use in place of its own."
        ),
    ] = None,
) -> None:
    """Download, convert or register a model or a team."""
    from tenuto.api.display import Display, printable
    from tenuto.cli.stores import open_store
    from tenuto.core.units import format_bytes
    from tenuto.formats.header import read_header
    from tenuto.store.summary import summarize
    from tenuto.text.template import read_template

    source = None if template is None else read_template(template).source
    with Display() as display:
        entry = open_store().pull(ref, quant=quant, name=name, template=source, report=display)
    facts = summarize(entry, read_header(entry.path))
    size = format_bytes(facts["size_bytes"])
    partners = ", ".join(facts["team"]["partners"]) if facts["team"] else ""
    company = f", with {partners}" if partners else ""
    print(printable(f"Ready ({facts['quantization']}, {size}{company}): tenuto run {entry.name}"))
