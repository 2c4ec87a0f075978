"""A stored model's adapter, checked against its weights."""

from functools import lru_cache
from pathlib import Path

from tenuto.backend.weights_files import WeightsFiles
from tenuto.core.errors import ModelNotFoundError
from tenuto.core.model import Adapter
from tenuto.formats.adapter import check_fits
from tenuto.formats.header import Header, read_header
from tenuto.store.entry import ModelEntry


def adapter_of(entry: ModelEntry, base: Header) -> Adapter | None:
    """Adapters lie in a store, which never changes a file."""
    if not entry.adapter:
        return None
    if not entry.adapter.is_file():
        raise ModelNotFoundError(f"The adapter of {entry.name} is gone. Create the model again.")
    adapter, header = _read(entry.adapter)
    check_fits(header, base)
    return adapter


@lru_cache(maxsize=128)
def _read(path: Path) -> tuple[Adapter, Header]:
    header = read_header(path)
    return Adapter(WeightsFiles([path]).sha256(), path, header.size_bytes), header
