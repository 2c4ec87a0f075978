"""From a reference to the recipe for its weights. What downloads is imported only when needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenuto.core.errors import SettingsError
from tenuto.core.events import Report
from tenuto.store import local
from tenuto.store.builds import names_quantization
from tenuto.store.entry import ModelEntry
from tenuto.store.references import HubName, Reference, Url, parse_name, parse_reference
from tenuto.store.weights import Recipe


def source_of(entry: ModelEntry, given: Reference | None = None) -> Reference:
    """Where `entry` was pulled from. A `given` URL is preferred, as it has the credentials."""
    if isinstance(given, Url):
        return given
    source = parse_name(entry.source) or parse_reference(entry.source)
    if isinstance(source, Path):
        local.file_entry(source)  # says so if it is gone or damaged
    return source


@contextmanager
def recipe_for(reference: Reference, quant: str | None, report: Report) -> Iterator[Recipe]:
    """The recipe can be carried out during the block, which keeps its server's connection."""
    if isinstance(reference, Path):
        yield local.folder_recipe(reference, quant)
    elif isinstance(reference, HubName):
        from tenuto.store.hub import Repository

        if quant and reference.tag and not names_quantization(reference.tag, quant):
            raise SettingsError(f"{reference} and --quant {quant} disagree. Give only one of them.")
        with Repository(reference, str(reference), report) as repository:
            yield repository.recipe(quant or reference.tag)
    else:
        from tenuto.store.registry import Registry
        from tenuto.store.url import UrlSite

        named = reference.file_name if isinstance(reference, Url) else reference.tag
        if quant and not names_quantization(named, quant):
            raise fixed_quantization(reference)
        with (
            UrlSite(reference, report)
            if isinstance(reference, Url)
            else Registry(reference, report) as site
        ):
            yield site.recipe()


def fixed_quantization(source: object) -> SettingsError:
    return SettingsError(
        f"{source} comes in one quantization, and --quant needs a hub repository or safetensors. "
        "Leave it out, or give the file or tag that has the quantization you want."
    )
