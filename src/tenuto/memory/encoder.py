"""The memory that a model's image encoder takes, once it has read an image."""

from pathlib import Path

from tenuto.formats.header import Header
from tenuto.memory.sizes import largest

MOST_PIXELS = 2048**2  # that it is given
MOST_TILE_TOKENS = 1024  # about a million pixels, where a model would take an image of any size
KEPT_TILES_BYTES = 2**25

_PIXEL_BYTES = 3 * (2 + 4)  # as given and as scaled, and in floats
_MERGED_PATCHES = 4


def projector_file(given: Path | None, model: Header) -> Path | None:
    """Ollama's builds have it inside."""
    return given or (model.paths[0] if model.encoder_bytes else None)


def encoder_bytes(header: Header) -> int:
    """An estimate, from a projector's header, or that of a model with one inside."""
    if not (weights_bytes := header.encoder_bytes or header.size_bytes * _is_projector(header)):
        return 0
    width, side = largest(header, "vision.embedding_length"), largest(header, "vision.image_size")
    inner = largest(header, "vision.feed_forward_length") or 4 * width
    kind = header.metadata.get("clip.projector_type", header.architecture)
    patches = MOST_TILE_TOKENS * _MERGED_PATCHES
    if kind in ("gemma3", "idefics3", "internvl", "llama4", "mlp"):  # their tiles have one size
        patches = (side // max(1, largest(header, "vision.patch_size"))) ** 2
    scratch_bytes = 4 * patches * (8 * width + 2 * inner)
    return weights_bytes + scratch_bytes + MOST_PIXELS * _PIXEL_BYTES + KEPT_TILES_BYTES


def _is_projector(header: Header) -> bool:
    return header.architecture == "clip"
