"""Routes for those who run the server: /health, and /metrics for Prometheus."""

from collections import Counter

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import PlainTextResponse, Response

from tenuto.hosting.host import Host
from tenuto.server.errors import Json
from tenuto.server.service import Service, ServiceDep

router = APIRouter()


@router.get("/health", responses={503: {"description": "Stalled or stopping", "model": dict}})
async def health(service: ServiceDep) -> Response:
    """503 while a step hangs, and while the server shuts down."""
    step_seconds = max((resident.step_seconds for resident in service.residents.all), default=0)
    stalled = any(r.hangs(service.config.stall_seconds) for r in service.residents.all)
    status = "stalled" if stalled else "stopping" if service.requests.stopping else "ok"
    body = {"status": status, "step_seconds": round(step_seconds, 3), **_counts(service)}
    return Json(body | {"models": len(service.residents.all)}, 200 if status == "ok" else 503)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: ServiceDep) -> Response:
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
            metrics.cells.labels(name).set(model.plan.main.capacity.cells)
            metrics.cells_used.labels(name).set(model.engine.cells_used(model.main.model))
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _counts(service: Service) -> dict[str, int]:
    states = Counter[str](request.state for request in service.requests.working)
    return {state: states[state] for state in ("running", "queued", "paused")}
