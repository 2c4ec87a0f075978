"""Routes that say which models there are. No reply says where a file is."""

import hashlib
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from fastapi import APIRouter
from pydantic import model_validator
from starlette.responses import Response

from tenuto.core.errors import ModelFileError
from tenuto.formats.header import TENSOR_TYPES, Header, read_header
from tenuto.hosting.embedder import embeds
from tenuto.server.bodies import Body, lenient
from tenuto.server.errors import Json, no_such_model
from tenuto.server.service import Served
from tenuto.store import ModelEntry, Store, teams
from tenuto.store.modelfile import write_modelfile, write_parameters
from tenuto.store.summary import finite
from tenuto.text.capabilities import capabilities

_TEMPLATE = "tokenizer.chat_template"
# Of these a header knows only the length, or little more. Ollama, too, gives null.
_LONG_LISTS = {f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "scores", "merges")}

router = APIRouter()


class Named(Body):
    """Older clients say `name`, and Go's sends the one that it does not use as empty text."""

    model: str

    @model_validator(mode="before")
    @classmethod
    def _either(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        fields = lenient(data)
        return lenient(fields | {"model": fields.get("model") or fields.get("name") or None})


@router.get("/api/tags")
@router.head("/api/tags", include_in_schema=False)
def tags(service: Served) -> Response:
    return Json({"models": _listings(service.store)})


@router.post("/api/show")
def show(body: Named, service: Served) -> Response:
    entry, header = look_up(service.store, body.model)
    listed = listing(entry, header)
    parts = {
        "license": entry.license,
        "modelfile": write_modelfile(entry, listed["name"]),
        "parameters": write_parameters(entry),
        "template": _template(entry, header),
        "system": entry.system,
        "messages": entry.messages,
        "team": teams.as_data(entry),
        "model_info": _model_info(header),
        "tensors": [
            {"name": tensor.name, "type": TENSOR_TYPES[tensor.type].name, "shape": tensor.shape}
            for tensor in header.tensors
        ],
    }
    shared = {key: listed[key] for key in ("details", "capabilities", "modified_at")}
    return Json({key: part for key, part in parts.items() if part} | shared)


@router.get("/v1/models")
def models(service: Served) -> Response:
    data = [_openai_model(listed["name"], listed) for listed in _listings(service.store)]
    return Json({"object": "list", "data": data})


@router.get("/v1/models/{name:path}")
def model(name: str, service: Served) -> Response:
    return Json(_openai_model(name, listing(*look_up(service.store, name))))


def look_up(store: Store, name: str) -> tuple[ModelEntry, Header]:
    entry = store.find(name)
    if entry is None:
        raise no_such_model(name)
    return entry, _header(entry)


def listing(entry: ModelEntry, header: Header) -> dict[str, Any]:
    """As /api/tags has it. The file may be gone: a loaded model outlives it."""
    size_bytes, modified = header.size_bytes, 0.0
    with suppress(OSError):
        stats = [path.stat() for path in header.paths]
        size_bytes, modified = sum(stat.st_size for stat in stats), stats[0].st_mtime
    # Not of the content, but like Ollama's: copies share it, and it changes when the model does.
    added = (entry.system, entry.template, entry.parameters, entry.context, entry.messages)
    identity = repr((entry.path, size_bytes, modified, added, entry.license))
    template = _template(entry, header)
    return {
        "name": _tagged(entry.name),
        "model": _tagged(entry.name),
        "modified_at": datetime.fromtimestamp(modified, UTC).isoformat(),
        "size": size_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": {
            "parent_model": _tagged(entry.parent) if entry.parent else "",
            "format": "gguf",
            "family": header.architecture,
            "families": [header.architecture],
            "parameter_size": _parameter_size(header.parameters),
            "quantization_level": header.quantization,
        },
        "capabilities": ["embedding"]
        if embeds(header)
        else ["completion", *capabilities(template)],
    }


def _listings(store: Store) -> list[dict[str, Any]]:
    """The newest first. A model that cannot be read is left out."""
    listings = []
    for entry in store.list():
        with suppress(ModelFileError):
            listings.append(listing(entry, _header(entry)))
    return sorted(listings, key=_created, reverse=True)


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


def _tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] or name.endswith(".gguf") else f"{name}:latest"


def _template(entry: ModelEntry, header: Header) -> str | None:
    own = header.metadata.get(_TEMPLATE)
    return entry.template or (own if isinstance(own, str) else None)


def _model_info(header: Header) -> dict[str, Any]:
    return {
        key: None if key in _LONG_LISTS else finite(value)
        for key, value in header.metadata.items()
        if not key.startswith((_TEMPLATE, "tokenizer.huggingface"))
    } | {"general.parameter_count": header.parameters}


def _parameter_size(count: int) -> str:
    """As Ollama writes it."""
    if count >= 10**9:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.2f}M" if count >= 10**6 else f"{count / 1e3:.0f}K"


def _openai_model(name: str, listed: dict[str, Any]) -> dict[str, Any]:
    folders = listed["name"].rpartition(":")[0].split("/")[:-1]
    owner = folders[-1] if folders else "library"
    return {"id": name, "object": "model", "created": int(_created(listed)), "owned_by": owner}


def _created(listed: dict[str, Any]) -> float:
    return datetime.fromisoformat(listed["modified_at"]).timestamp()
