"""Names, downloads and conversion: everything between a model reference and a GGUF on disk."""

from tenuto.store.entry import ModelEntry
from tenuto.store.store import Store

__all__ = ["ModelEntry", "Store"]
