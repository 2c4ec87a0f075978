"""Ollama's routes that say that the server is up, and which models it has in memory."""

import math
from datetime import datetime, timedelta
from typing import Any

from fastapi import APIRouter
from starlette.responses import PlainTextResponse, Response

from tenuto import __version__
from tenuto.hosting.host import Host
from tenuto.hosting.running import RunningModel
from tenuto.server.apis.ollama.models import listing
from tenuto.server.errors import Json
from tenuto.server.residents import Resident
from tenuto.server.service import ServiceDep

OLLAMA_VERSION = "0.24.0"  # whose API this is; some clients decide by it what they may ask

_FOREVER = timedelta(days=36500)

router = APIRouter()


@router.get("/", response_class=PlainTextResponse)
@router.head("/", include_in_schema=False)
async def alive() -> Response:
    """Clients look for these very words."""
    return PlainTextResponse("Ollama is running", headers={"X-Tenuto-Version": __version__})


@router.get("/api/version")
@router.head("/api/version", include_in_schema=False)
async def version() -> Response:
    return Json({"version": OLLAMA_VERSION, "tenuto": __version__})


@router.get("/api/ps")
async def loaded_models(service: ServiceDep) -> Response:
    residents = sorted(service.residents.all, key=lambda resident: -resident.seconds_left)
    models = [_process(r) for r in residents if r.leases or not r.leaving]
    return Json({"models": models, "memory_budget": service.residents.budget_bytes})


def _process(resident: Resident) -> dict[str, Any]:
    left = _FOREVER if resident.keep_alive == math.inf else timedelta(seconds=resident.seconds_left)
    in_ram_bytes, on_devices_bytes = _in_use(resident)
    host = resident.model if isinstance(resident.model, Host) else None
    partners = (
        [
            {"name": partner.name, "size": _held_bytes(host, partner)}
            for partner in host.partner_models
        ]
        if host
        else []
    )
    listed = listing(resident.entry, resident.header)
    return {name: listed[name] for name in ("name", "model", "digest", "details")} | {
        "size": in_ram_bytes + on_devices_bytes,
        "expires_at": (datetime.now().astimezone() + left).isoformat(),
        "size_vram": on_devices_bytes,
        "context_length": resident.latest_context,
        "partners": partners,
    }


def _in_use(resident: Resident) -> tuple[int, int]:
    """Bytes in RAM and on devices."""
    if not isinstance(host := resident.model, Host):
        return resident.memory_bytes, 0
    plan, held = host.plan, [_held_bytes(host, model) for model in host.models.values()]
    shares = (plan.main.split.shares[device.name] for device in plan.main.split.devices)
    in_ram = (max(held) if plan.in_turn else sum(held)) + plan.embedder_bytes
    return in_ram, sum(share.total_bytes for share in shares)


def _held_bytes(host: Host, model: RunningModel) -> int:
    """A pool in RAM takes only as much as it holds."""
    planned = model.planned
    if planned.split.devices or not planned.is_lazy:
        return planned.reserved_bytes
    empty_cells = planned.capacity.cells - host.engine.cells_used(model.model)
    return planned.reserved_bytes - empty_cells * planned.state.cell_bytes
