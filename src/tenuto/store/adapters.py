"""From a LoRA adapter, wherever it is, to the recipe for its GGUF in the store."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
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


def peft_recipe(
    identity: str, base: Header, files: Path | Callable[[Path, Report], None]
) -> Recipe:
    """Converts PEFT's two `files`: those in a folder, or those that a function puts into one."""

    def make(target: Path, scratch: Path, report: Report) -> None:
        from tenuto.store.convert.adapter import convert_adapter

        if callable(files):
            files(scratch, report)
        convert_adapter(scratch if callable(files) else files, target, base, report)

    # All of the base that a conversion depends on. Its quantizations agree in that.
    prefix = f"{base.architecture}."
    sizes = sorted((key, value) for key, value in base.metadata.items() if key.startswith(prefix))
    layout = hashlib.sha256(repr(sizes).encode()).hexdigest()
    return Recipe(f"{identity} {layout}", ADAPTER_FILE_NAME, make)


def _on_this_machine(path: Path, base: Header) -> Recipe:
    folder = path.parent if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else path
    if (folder / ADAPTER_CONFIG).is_file():
        return peft_recipe(f"{str(folder)!r} {local.fingerprint(folder)}", base, folder)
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
    return Recipe(identity, ADAPTER_FILE_NAME, lambda target, *_: shutil.copyfile(files[0], target))
