"""Routes that say what the server is doing."""

import math
from collections import Counter
from datetime import datetime, timedelta
from typing import Any

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import PlainTextResponse, Response

from tenuto import __version__
from tenuto.hosting.host import Host
from tenuto.hosting.running import RunningModel
from tenuto.memory.planner import is_lazy
from tenuto.server.catalog import listing
from tenuto.server.errors import Json
from tenuto.server.residents import Resident
from tenuto.server.service import Served, Service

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
async def loaded_models(service: Served) -> Response:
    residents = sorted(service.residents.all, key=lambda resident: -resident.seconds_left)
    models = [_process(r) for r in residents if r.leases or not r.leaving]
    return Json({"models": models, "memory_budget": service.residents.budget_bytes})


@router.get("/health", responses={503: {"description": "Stalled or stopping", "model": dict}})
async def health(service: Served) -> Response:
    """503 while a step hangs, and while the server shuts down."""
    step_seconds = max((resident.step_seconds for resident in service.residents.all), default=0)
    stalled = any(r.hangs(service.config.stall_seconds) for r in service.residents.all)
    status = "stalled" if stalled else "stopping" if service.tickets.stopping else "ok"
    body = {"status": status, "step_seconds": round(step_seconds, 3), **_counts(service)}
    return Json(body | {"models": len(service.residents.all)}, 200 if status == "ok" else 503)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: Served) -> Response:
    metrics = service.metrics
    for state, count in _counts(service).items():
        metrics.generations.labels(state).set(count)
    metrics.budget.set(service.residents.budget_bytes)
    for gauge in (metrics.memory, metrics.step_seconds, metrics.cells, metrics.cells_used):
        gauge.clear()
    for resident in service.residents.all:
        name, model = resident.entry.name, resident.model
        metrics.memory.labels(name).set(resident.memory_bytes)
        metrics.step_seconds.labels(name).set(resident.step_seconds)
        if isinstance(model, Host):
            metrics.cells.labels(name).set(model.plan.capacity.cells)
            metrics.cells_used.labels(name).set(model.engine.cells_used(model.main.model))
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _counts(service: Service) -> dict[str, int]:
    states = Counter[str](ticket.state for ticket in service.tickets.working)
    return {state: states[state] for state in ("running", "queued", "paused")}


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
    held = [_held_bytes(host, member) for member in (host.main, *host.partner_models)]
    split = host.plan.split
    shares = [split.shares[device.name].total_bytes for device in split.devices] if split else []
    return (max(held) if host.in_turn else sum(held)) + host.embedder_bytes, sum(shares)


def _held_bytes(host: Host, member: RunningModel) -> int:
    """A pool in RAM takes only as much as it holds."""
    plan = member.seat.plan
    if plan.split or not is_lazy(bool(plan.placement.instruction_set)):
        return plan.memory_bytes
    empty_cells = plan.capacity.cells - host.engine.cells_used(member.model)
    return plan.memory_bytes - empty_cells * plan.verdict.cell_bytes
