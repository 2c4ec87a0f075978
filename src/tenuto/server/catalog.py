"""Finds the stored model that a request names, and lists all of them with their headers."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tenuto.core.errors import ModelFileError
from tenuto.core.settings import Settings
from tenuto.formats.header import Header, read_header
from tenuto.hosting.partners import Partners, partners_of
from tenuto.server.errors import no_such_model
from tenuto.store import ModelEntry, Store
from tenuto.store.entry import StoredModel


def find_entry(store: Store, name: str) -> ModelEntry:
    if entry := store.find(name):
        return entry
    raise no_such_model(name)


def find_team(store: Store, name: str, changes: Mapping[str, Any]) -> tuple[ModelEntry, Partners]:
    """The model's own settings decide whether a drafter is looked for. `changes` do not."""
    entry = find_entry(store, name)
    defaults = Settings().updated(entry.parameters)
    partners = partners_of(
        defaults.updated(changes), lambda other: StoredModel.of(find_entry(store, other))
    )
    return entry, replace(partners, auto=defaults.draft == "auto" and not defaults.cascade)


def look_up(store: Store, name: str) -> tuple[ModelEntry, Header]:
    entry = find_entry(store, name)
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
