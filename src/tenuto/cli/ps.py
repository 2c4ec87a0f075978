"""`tenuto ps`."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any

from typer import Option

from tenuto.cli.layout import table
from tenuto.cli.options import ApiKey, Json

Host = Annotated[
    str | None, Option(metavar="URL", help="The server. Default: TENUTO_HOST, or 127.0.0.1:11434.")
]
Generations = Annotated[
    bool, Option("--generations", help="Also list the answers under way, paused ones included.")
]

_FOREVER_SECONDS = 20 * 365 * 86400  # as in Ollama


def ps(
    generations: Generations = False,
    host: Host = None,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """List the models that the server has loaded."""
    from tenuto.api.remote.connection import Connection

    server = Connection.to_tenuto(host, api_key) if generations else Connection(host, api_key)
    with server.failures():
        listed = {"models": server.call("GET", "/api/ps")["models"]}
        tables = [_models(listed["models"])]
        if generations:
            listed["generations"] = found = server.call("GET", "/api/generations")["generations"]
            tables.append([("ID", "MODEL", "STATE", "TOKENS", "AGE"), *map(_generation, found)])
    print(json.dumps(listed, indent=2) if as_json else "\n\n".join(map(table, tables)))


def _models(models: list[dict[str, Any]]) -> list[tuple[object, ...]]:
    """A model's size includes its partners'."""
    from tenuto.core.units import format_bytes

    rows = [("NAME", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"), *map(_model, models)]
    partners = [
        ", ".join(
            f"{one['name']} ({format_bytes(one['size'])})" for one in model.get("partners", ())
        )
        for model in models
    ]
    if not any(partners):
        return rows
    return [(*row, cell) for row, cell in zip(rows, ["PARTNERS", *partners], strict=True)]


def _model(model: dict[str, Any]) -> tuple[object, ...]:
    from tenuto.core.units import format_bytes

    on_gpu = round(100 * model["size_vram"] / (model["size"] or 1))
    split = f"{100 - on_gpu}%/{on_gpu}% CPU/GPU"
    processor = {0: "100% CPU", 100: "100% GPU"}.get(on_gpu, split)
    left = (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)).total_seconds()
    until = "Forever" if left > _FOREVER_SECONDS else f"{_span(left)} from now"
    size = format_bytes(model["size"])
    return model["name"], size, processor, model.get("context_length", ""), until


def _generation(generation: dict[str, Any]) -> tuple[object, ...]:
    state = "paused on disk" if generation["on_disk"] else generation["state"]
    age = _span(datetime.now(UTC).timestamp() - generation["created"])
    return generation["id"], generation["model"], state, generation["tokens"], age


def _span(seconds: float) -> str:
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    unit, size = next((unit for unit in units if seconds >= unit[1]), ("second", 1))
    count = max(0, round(seconds / size))
    return f"{count} {unit}{'' if count == 1 else 's'}"
