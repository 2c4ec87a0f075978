"""From a reference to the recipe for its weights. What downloads is imported only when needed."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from tenuto.core.errors import SettingsError
from tenuto.core.events import Report
from tenuto.store import local
from tenuto.store.builds import names_quantization
from tenuto.store.entry import ModelEntry
from tenuto.store.references import (
    HubName,
    OllamaName,
    Reference,
    Url,
    name_from_file,
    parse_name,
    parse_reference,
)
from tenuto.store.weights import Recipe


def source_of(entry: ModelEntry, given: Reference | None = None) -> Reference:
    """`given` is what led to `entry`. If that is its URL, it has the credentials too."""
    if isinstance(given, Url):
        return given
    source = parse_name(entry.source) or parse_reference(entry.source)
    if isinstance(source, Path):
        local.file_entry(source)  # says so if it is gone or damaged
    return source


def recipe_for(
    reference: Reference, quant: str | None, report: Report
) -> AbstractContextManager[Recipe]:
    if isinstance(reference, Path):
        return nullcontext(local.folder_recipe(reference, quant, report))
    if isinstance(reference, HubName):
        from tenuto.store.hub import hub_recipe

        if not (quant and reference.tag) or names_quantization(reference.tag, quant):
            return hub_recipe(reference, quant, report)
        raise SettingsError(f"{reference} and --quant {quant} disagree. Give only one of them.")
    named = reference.tag if isinstance(reference, OllamaName) else reference.file_name
    if quant and not names_quantization(named, quant):
        raise fixed_quantization(str(reference))
    if isinstance(reference, Url):
        from tenuto.store.url import url_recipe

        return url_recipe(reference, report)
    from tenuto.store.registry import registry_recipe

    return registry_recipe(reference, report)


def default_name(reference: Url | Path) -> str:
    return name_from_file(reference.file_name if isinstance(reference, Url) else reference.name)


def fixed_quantization(source: object) -> SettingsError:
    return SettingsError(
        f"{source} comes in one quantization, and --quant needs a hub repository or safetensors. "
        "Leave it out, or give the file or tag that has the quantization you want."
    )
