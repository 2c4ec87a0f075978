"""A model's facts as plain data, fit for JSON."""

import math
from datetime import datetime
from typing import Any

from tenuto.core.events import ignore
from tenuto.formats.header import Header
from tenuto.memory.encoder import projector_file
from tenuto.store import teams
from tenuto.store.entry import ModelEntry
from tenuto.text.choice import template_of


def summarize(entry: ModelEntry, header: Header) -> dict[str, Any]:
    """What a list of models shows."""
    stats = [path.stat() for path in header.paths]
    modified = datetime.fromtimestamp(stats[0].st_mtime).astimezone()
    return {
        "name": entry.name,
        "path": str(entry.path),
        "source": entry.source,
        "owner": entry.owner,
        "architecture": header.architecture,
        "parameter_count": header.parameters,
        "parameter_size": _format_count(header.parameters),
        "quantization": header.quantization,
        "size_bytes": sum(stat.st_size for stat in stats),
        "modified_at": modified.isoformat(timespec="seconds"),
        "team": teams.as_data(entry),
    }


def describe(entry: ModelEntry, header: Header) -> dict[str, Any]:
    """All that is known about one model."""
    template = template_of(entry, header.metadata, ignore)
    return summarize(entry, header) | {
        "paths": [str(path) for path in header.paths],
        "context_length": finite(header.get("context_length")),
        "parent": entry.parent,
        "adapter": entry.adapter and str(entry.adapter),
        "projector": str(projector_file(entry.projector, header) or "") or None,
        "team_file": entry.team_file,
        "context": entry.context,
        "system": entry.system,
        "parameters": teams.without_credentials(entry.parameters),
        "messages": list(entry.messages),
        "license": entry.license,
        "template": template and template.source,
        "template_source": "pull" if entry.template else "model" if template else None,
        "metadata": {key: finite(value) for key, value in header.metadata.items()},
    }


def _format_count(count: int) -> str:
    """`135M` or `1.7B`, as models are named."""
    if count >= 999_500_000:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.0f}M" if count >= 999_500 else f"{count / 1e3:.0f}K"


def finite(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(value, tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
