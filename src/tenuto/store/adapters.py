"""From a LoRA adapter, wherever it is, to the recipe for its GGUF in the store."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenuto.core.errors import ModelNotFoundError, SettingsError
from tenuto.core.events import Report
from tenuto.formats.adapter import check_fits
from tenuto.formats.header import Header, read_header
from tenuto.store import local
from tenuto.store.purposes import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tenuto.store.references import HubName, Reference, Url
from tenuto.store.weights import ADAPTER_FILE_NAME, Recipe


@contextmanager
def adapter_recipe(reference: Reference, base: Header, report: Report) -> Iterator[Recipe]:
    """The recipe can be carried out during the block."""
    if isinstance(reference, Path):
        yield _on_this_machine(reference, base)
    elif isinstance(reference, HubName):
        from tenuto.store.hub import Repository

        with Repository(reference, str(reference), report) as repository:
            yield repository.adapter_recipe(base)
    elif isinstance(reference, Url):
        from tenuto.store.url import UrlSite

        with UrlSite(reference) as site:
            yield site.recipe()
    else:
        raise ModelNotFoundError(
            f"There is no adapter {reference}. Give its GGUF, its folder or its repository."
        )


def from_peft(folder: Path, target: Path, base: Header, report: Report) -> None:
    from tenuto.store.convert.adapter import convert_adapter

    convert_adapter(folder, target, base, report)


def layout_of(base: Header) -> str:
    """All that a conversion for this base depends on. Its quantizations agree in that."""
    prefix = f"{base.architecture}."
    sizes = sorted((key, value) for key, value in base.metadata.items() if key.startswith(prefix))
    return hashlib.sha256(repr(sizes).encode()).hexdigest()


def _on_this_machine(path: Path, base: Header) -> Recipe:
    folder = path.parent if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else path
    if (folder / ADAPTER_CONFIG).is_file():
        identity = f"{str(folder)!r} {local.fingerprint(folder)} {layout_of(base)}"
        return Recipe(
            identity, ADAPTER_FILE_NAME, lambda to, _, report: from_peft(folder, to, base, report)
        )
    if not path.exists():
        raise ModelNotFoundError(f"There is no adapter {path}. Check the path.")
    files = sorted(path.glob("*.gguf")) if path.is_dir() else [path]
    if len(files) != 1:
        raise SettingsError(
            f"{path} holds no {ADAPTER_CONFIG}, and not one GGUF. Give one adapter."
        )
    check_fits(read_header(files[0]), base)
    with files[0].open("rb") as file:
        identity = hashlib.file_digest(file, "sha256").hexdigest()

    def copy(target: Path, scratch: Path, report: Report) -> None:
        shutil.copyfile(files[0], target)

    return Recipe(identity, ADAPTER_FILE_NAME, copy)
