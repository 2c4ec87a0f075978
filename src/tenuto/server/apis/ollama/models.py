"""Ollama's routes that say what the server has, stored or loaded. None says where a file is."""

import asyncio
import hashlib
import math
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from fastapi import APIRouter
from pydantic import model_validator
from starlette.responses import PlainTextResponse, Response

from tenuto import __version__
from tenuto.backend.unsupported import is_reranker
from tenuto.core.events import ignore
from tenuto.engine.prompts import folder
from tenuto.formats.header import TENSOR_TYPES, Header
from tenuto.hosting.embedder import kind_of
from tenuto.hosting.host import Host
from tenuto.hosting.running import RunningModel
from tenuto.memory.encoder import projector_file
from tenuto.server.bodies import Body, lenient
from tenuto.server.catalog import look_up, modified_at, readable_models, tagged
from tenuto.server.errors import Json
from tenuto.server.leases import Resident
from tenuto.server.service import ServiceDep
from tenuto.store import ModelEntry, teams
from tenuto.store.modelfile import write_modelfile, write_parameters
from tenuto.store.summary import finite
from tenuto.text.choice import template_of
from tenuto.text.markup import capabilities
from tenuto.text.template import Template

OLLAMA_VERSION = "0.24.0"  # whose API this is; some clients decide by it what they may ask

_FOREVER = timedelta(days=36500)
_TEMPLATE = "tokenizer.chat_template"
# A `Header` does not keep these lists whole. Ollama, too, gives null for them.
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


@router.get("/", response_class=PlainTextResponse)
@router.head("/", include_in_schema=False)
async def alive() -> Response:
    """Clients look for these very words."""
    return PlainTextResponse("Ollama is running", headers={"X-Tenuto-Version": __version__})


@router.get("/api/version")
@router.head("/api/version", include_in_schema=False)
async def version() -> Response:
    return Json({"version": OLLAMA_VERSION, "tenuto": __version__})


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
        "template": _template(entry, header).source,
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


@router.get("/api/ps")
async def loaded_models(service: ServiceDep) -> Response:
    on_disk_bytes = sum(one.size_bytes for one in await asyncio.to_thread(folder.kept))
    residents = sorted(service.residents.all, key=lambda resident: -resident.seconds_left)
    models = [_process(r) for r in residents if r.leases or not r.leaving]
    hosts = [resident.model for resident in residents if isinstance(resident.model, Host)]
    in_ram_bytes = sum(h.engine.copies_bytes_of(m) for h in hosts for m in h.engine.runners)
    own = {"prompt_cache": {"ram": in_ram_bytes, "disk": on_disk_bytes}}
    return Json({"models": models, "memory_budget": service.residents.budget_bytes} | own)


def listing(entry: ModelEntry, header: Header) -> dict[str, Any]:
    """A model's entry in /api/tags. This may wait for its template to be rendered."""
    if kind_of(header):
        can = ["rerank" if is_reranker(header) else "embedding"]
    else:
        can = ["completion", *capabilities(_template(entry, header))]
        can += ["vision"] * bool(projector_file(entry.projector, header))
    fills_in = any(
        f"tokenizer.ggml.{name}_token_id" in header.metadata for name in ("fim_pre", "prefix")
    )
    can += ["insert"] * (fills_in or ".Suffix" in (entry.ollama_template or ""))
    return _description(entry, header) | {"capabilities": can}


def _description(entry: ModelEntry, header: Header) -> dict[str, Any]:
    """The file may be gone: a loaded model outlives it."""
    size_bytes, modified = header.size_bytes, modified_at(header)
    with suppress(OSError):
        size_bytes = sum(path.stat().st_size for path in header.paths)
    # The digest hashes no weights, but as in Ollama, copies share it and a change alters it.
    template = entry.template or entry.ollama_template
    added = (entry.system, template, entry.parameters, entry.context, entry.messages)
    files = filter(None, (entry.projector, entry.adapter))
    identity = repr((entry.path, size_bytes, modified, added, entry.license, *files))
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
    }


def _template(entry: ModelEntry, header: Header) -> Template:
    return template_of(entry, header.metadata, ignore) or Template("")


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


def _process(resident: Resident) -> dict[str, Any]:
    left = _FOREVER if resident.keep_alive == math.inf else timedelta(seconds=resident.seconds_left)
    in_ram_bytes, on_devices_bytes = _in_use(resident)
    listed = _description(resident.entry, resident.header)
    return {name: listed[name] for name in ("name", "model", "digest", "details")} | {
        "size": in_ram_bytes + on_devices_bytes,
        "expires_at": (datetime.now().astimezone() + left).isoformat(),
        "size_vram": on_devices_bytes,
        "context_length": resident.latest_context,
        "partners": _partners(resident.model) if isinstance(resident.model, Host) else [],
    }


def _partners(host: Host) -> list[dict[str, Any]]:
    return [{"name": model.name, "size": _held_bytes(host, model)} for model in host.partner_models]


def _in_use(resident: Resident) -> tuple[int, int]:
    """Bytes in RAM and on devices."""
    if not isinstance(host := resident.model, Host):
        return host.memory_bytes, 0
    plan, held = host.plan, [_held_bytes(host, model) for model in host.models.values()]
    shares = (plan.main.split.shares[device.name] for device in plan.main.split.devices)
    in_ram = (max(held) if plan.in_turn else sum(held)) + plan.embedder_bytes
    return in_ram, sum(share.total_bytes for share in shares)


def _held_bytes(host: Host, model: RunningModel) -> int:
    """A KV pool in RAM takes memory only for the cells that are in use."""
    planned = model.planned
    held_bytes = planned.reserved_bytes - planned.encoder_bytes * (not host.has_read_images)
    if planned.split.devices or not planned.is_lazy:
        return held_bytes
    empty_cells = planned.capacity.cells - host.engine.cells_used(model.model)
    empty_bytes = planned.capacity.copies_bytes - host.engine.copies_bytes_of(model.model)
    return held_bytes - empty_bytes - empty_cells * planned.state.cell_bytes
