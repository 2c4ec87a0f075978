"""Routes for those who run the server: /health, and /metrics for Prometheus."""

from collections import Counter
from functools import partial

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from starlette.responses import PlainTextResponse, Response

from tenuto.hosting.host import Host
from tenuto.server.errors import Json
from tenuto.server.service import Service, ServiceDep

router = APIRouter()


@router.get("/health", responses={503: {"description": "Not ready", "model": dict}})
async def health(service: ServiceDep) -> Response:
    """503 while models are preloaded, while a step hangs, and while the server shuts down."""
    step_seconds = max((resident.step_seconds for resident in service.residents.all), default=0)
    stalled = any(r.hangs(service.config.stall_seconds) for r in service.residents.all)
    status = "stalled" if stalled else "stopping" if service.requests.stopping else "ok"
    status = "loading" if status == "ok" and service.is_preloading else status
    body = {"status": status, "step_seconds": round(step_seconds, 3), **_counts(service)}
    return Json(body | {"models": len(service.residents.all)}, 200 if status == "ok" else 503)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: ServiceDep) -> Response:
    # Gauges are made anew each time, so none is left of a model that was unloaded.
    gauge = partial(Gauge, namespace="tenuto", registry=(now := CollectorRegistry()))
    generations = gauge("generations", "Requests at work", ["state"])
    memory = gauge("model_memory_bytes", "The most that a model may take", ["model"])
    gauge("memory_budget_bytes", "For all models").set(service.residents.budget_bytes)
    cells_used = gauge("kv_cells_used", "Tokens in a model's KV pool", ["model"])
    cells = gauge("kv_cells", "Tokens that it has room for", ["model"])
    step_seconds = gauge("step_seconds", "For how long the current step has run", ["model"])
    for state, count in _counts(service).items():
        generations.labels(state).set(count)
    for resident in service.residents.all:
        name, model = resident.entry.name, resident.model
        memory.labels(name).set(model.memory_bytes)
        step_seconds.labels(name).set(resident.step_seconds)
        if isinstance(model, Host):
            cells.labels(name).set(model.plan.main.capacity.cells)
            cells_used.labels(name).set(model.engine.cells_used(model.main.model))
    text = generate_latest(service.metrics.registry) + generate_latest(now)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def _counts(service: Service) -> dict[str, int]:
    states = Counter[str](request.state for request in service.requests.working)
    return {state: states[state] for state in ("running", "queued", "paused")}
