"""The stored models with their headers, for each API's routes that list and describe them."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from tenuto.core.errors import ModelFileError
from tenuto.formats.header import Header, read_header
from tenuto.server.errors import no_such_model
from tenuto.store import ModelEntry, Store


def look_up(store: Store, name: str) -> tuple[ModelEntry, Header]:
    entry = store.find(name)
    if entry is None:
        raise no_such_model(name)
    return entry, _header(entry)


def readable_models(store: Store) -> list[tuple[ModelEntry, Header]]:
    """The newest first. A model that cannot be read is left out."""
    models = []
    for entry in store.list():
        with suppress(ModelFileError):
            models.append((entry, _header(entry)))
    return sorted(models, key=lambda model: modified_at(model[1]), reverse=True)


def modified_at(header: Header) -> float:
    """Seconds since the epoch, or 0 if the file is gone: a loaded model outlives it."""
    with suppress(OSError):
        return header.paths[0].stat().st_mtime
    return 0.0


def tagged(name: str) -> str:
    """The name as lists show it: `tiny` is `tiny:latest`."""
    return name if ":" in name.rpartition("/")[2] or name.endswith(".gguf") else f"{name}:latest"


def _header(entry: ModelEntry) -> Header:
    try:
        stat = entry.path.stat()
        return _remembered_header(entry.path, (stat.st_ino, stat.st_size, stat.st_mtime_ns))
    except (OSError, ModelFileError) as error:
        raise ModelFileError(
            f"The file of {entry.name} cannot be read. `tenuto show {entry.name}` says why."
        ) from error


@lru_cache(maxsize=128)
def _remembered_header(path: Path, version: object) -> Header:
    """Reading one walks through its whole vocabulary, and some clients list every few seconds."""
    return read_header(path)
