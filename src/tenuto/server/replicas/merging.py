"""For the routes that are about the whole server: one reply from those of all replicas."""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import Response

from tenuto.server.errors import Json

Bodies: TypeAlias = dict[str, bytes]  # by replica


def loaded_models(bodies: Bodies) -> Response:
    replies, models = _parsed(bodies), dict[str, Any]()
    for model in (model for reply in replies for model in reply["models"]):
        total = models.setdefault(model["name"], model | {"size": 0, "size_vram": 0, "replicas": 0})
        total["size"] += model["size"]
        total["size_vram"] += model["size_vram"]
        total["replicas"] += 1
    caches = [reply["prompt_cache"] for reply in replies]
    cache = {"ram": _sum(caches, "ram"), "disk": max((one["disk"] for one in caches), default=0)}
    own = {"memory_budget": _sum(replies, "memory_budget"), "prompt_cache": cache}
    return Json({"models": list(models.values())} | own)


def generations(bodies: Bodies) -> Response:
    """Every replica lists those in the shared folder, even one that another has resumed."""
    listed = [one for reply in _parsed(bodies) for one in reply["generations"]]
    each_once = {
        (one["id"], one["created"]): one
        for one in sorted(listed, key=lambda one: not one["on_disk"])
    }
    return Json({"generations": sorted(each_once.values(), key=lambda one: one["created"])})


def health(bodies: Bodies) -> Response:
    replies = _parsed(bodies)
    states = [reply["status"] for reply in replies]
    status = "ok" if "ok" in states else next(iter(states), "starting")
    body = {name: _sum(replies, name) for name in ("running", "queued", "paused", "models")}
    body["step_seconds"] = max((reply["step_seconds"] for reply in replies), default=0)
    whole = {"status": status, **body, "replicas": states.count("ok")}
    return Json(whole, 200 if status == "ok" else 503)


def metrics(bodies: Bodies) -> Response:
    families = _Families()
    for replica, body in bodies.items():
        for family in text_string_to_metric_families(body.decode()):
            merged = families.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            merged.samples += [
                s._replace(labels=s.labels | {"replica": replica}) for s in family.samples
            ]
    return Response(generate_latest(families), media_type=CONTENT_TYPE_LATEST)


MERGED: dict[tuple[str, str], Callable[[Bodies], Response]] = {
    ("GET", "/api/ps"): loaded_models,
    ("GET", "/api/generations"): generations,
    ("GET", "/health"): health,
    ("GET", "/metrics"): metrics,
}


class _Families(dict[str, Metric]):
    def collect(self) -> Iterable[Metric]:
        return self.values()


def _parsed(bodies: Bodies) -> list[Any]:
    return [json.loads(body) for body in bodies.values()]


def _sum(objects: list[Any], name: str) -> int:
    return sum(one[name] for one in objects)
