"""The errors of Tenuto's own API."""

from typing import Any

from tenuto.core.errors import TenutoError
from tenuto.formats import wire
from tenuto.server.errors import without_home


def native_error(error: TenutoError, field: str | None = None) -> dict[str, Any]:
    """Ollama's shape, and what `tenuto.connect` needs to raise the same exception."""
    return wire.encode_error(error) | {"error": without_home(str(error))}
