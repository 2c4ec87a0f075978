"""`tenuto pull`."""

from typing import Annotated

from tenuto.api.display import Display, printable
from tenuto.cli.options import argument, option
from tenuto.core.units import format_bytes


def command(
    ref: Annotated[
        str,
        argument(
            "REF",
            "A name such as smollm2:360m, a repository such as org/repo:Q4_K_M, "
            "a GGUF file or URL, a folder of safetensors, or a team file.",
        ),
    ],
    quant: Annotated[
        str | None, option("--quant NAME", "The build to choose or convert to, such as Q4_0.")
    ] = None,
    name: Annotated[str | None, option("--as NAME", "Store it under this name.")] = None,
    template: Annotated[
        str | None, option("--template FILE", "A Jinja chat template to use in place of its own.")
    ] = None,
    draft: Annotated[
        bool, option("--draft", "Also fetch a small model or a head that speeds it up.")
    ] = False,
) -> None:
    """Download, convert or register a model or a team."""
    from tenuto.cli.stores import open_store
    from tenuto.formats.head import is_only_head
    from tenuto.formats.header import read_header
    from tenuto.store.drafters import pull_drafter
    from tenuto.store.summary import summarize
    from tenuto.text.template import read_template

    source = None if template is None else read_template(template).source
    store = open_store()
    with Display() as display:
        entry = store.pull(ref, quant=quant, name=name, template=source, report=display)
        drafter = pull_drafter(entry, store, display) if draft else None
    facts = summarize(entry, header := read_header(entry.path))
    about = f"{facts['quantization']}, {format_bytes(facts['size_bytes'])}"
    if facts["team"] and facts["team"]["partners"]:
        about += f", with {', '.join(facts['team']['partners'])}"
    use = (
        "it will guess for the model that it fits"
        if is_only_head(header)
        else f"tenuto run {entry.name}"
    )
    if draft:
        alone = "It is too small to gain from a drafter, and will guess by lookup."
        print(printable(f"It will guess with {drafter.name}." if drafter else alone))
    print(printable(f"Ready ({about}): {use}"))
