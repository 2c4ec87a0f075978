"""/api/tags and /api/show: which models there are. No reply says where a file is."""

import hashlib
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter
from pydantic import model_validator
from starlette.responses import Response

from tenuto.formats.header import TENSOR_TYPES, Header
from tenuto.hosting.embedder import embeds
from tenuto.server.bodies import Body, lenient
from tenuto.server.catalog import look_up, modified_at, readable_models, tagged
from tenuto.server.errors import Json
from tenuto.server.service import ServiceDep
from tenuto.store import ModelEntry, teams
from tenuto.store.modelfile import write_modelfile, write_parameters
from tenuto.store.summary import finite
from tenuto.text.capabilities import capabilities

_TEMPLATE = "tokenizer.chat_template"
# Of these a header knows only the length, or little more. Ollama, too, gives null.
_LONG_LISTS = {f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "scores", "merges")}

router = APIRouter()


class NamedRequest(Body):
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
def tags(service: ServiceDep) -> Response:
    return Json({"models": [listing(*model) for model in readable_models(service.store)]})


@router.post("/api/show")
def show(body: NamedRequest, service: ServiceDep) -> Response:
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


def listing(entry: ModelEntry, header: Header) -> dict[str, Any]:
    """As /api/tags has it. The file may be gone: a loaded model outlives it."""
    size_bytes, modified = header.size_bytes, modified_at(header)
    with suppress(OSError):
        size_bytes = sum(path.stat().st_size for path in header.paths)
    # Not of the content, but like Ollama's: copies share it, and it changes when the model does.
    added = (entry.system, entry.template, entry.parameters, entry.context, entry.messages)
    identity = repr((entry.path, size_bytes, modified, added, entry.license))
    template = _template(entry, header)
    return {
        "name": tagged(entry.name),
        "model": tagged(entry.name),
        "modified_at": datetime.fromtimestamp(modified, UTC).isoformat(),
        "size": size_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": {
            "parent_model": tagged(entry.parent) if entry.parent else "",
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
