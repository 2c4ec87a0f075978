"""`tenuto ps`."""

from datetime import UTC, datetime
from typing import Annotated, Any

from tenuto.cli.layout import print_report, table
from tenuto.cli.options import ApiKey, Host, Json, option
from tenuto.core.units import format_bytes

Generations = Annotated[
    bool, option("--generations", "Also list the answers under way, paused ones included.")
]

_FOREVER_SECONDS = 20 * 365 * 86400  # as in Ollama


def command(
    generations: Generations = False,
    host: Host = None,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """List the models that the server has loaded."""
    from tenuto.api.remote.connection import Connection

    server = Connection.to_tenuto(host, api_key) if generations else Connection(host, api_key)
    with server.failures():
        reply = server.call("GET", "/api/ps")
        listed = {name: reply[name] for name in ("models", "prompt_cache") if name in reply}
        tables = [_models(listed["models"])]
        if generations:
            listed["generations"] = found = server.call("GET", "/api/generations")["generations"]
            tables.append([("ID", "MODEL", "STATE", "TOKENS", "AGE"), *map(_generation, found)])
        parts = [*map(table, tables), *_prompt_cache(**listed.get("prompt_cache", {}))]
    print_report(as_json, listed, "\n\n".join(parts))


def _prompt_cache(ram: int = 0, disk: int = 0, **_: object) -> list[str]:
    line = f"Prompt cache: {format_bytes(ram)} in RAM, {format_bytes(disk)} on disk"
    return [line] if ram or disk else []


def _models(models: list[dict[str, Any]]) -> list[tuple[object, ...]]:
    """A model's size includes its partners'."""
    heading = "PARTNERS" if any(model.get("partners") for model in models) else ""
    return [("NAME", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL", heading), *map(_model, models)]


def _model(model: dict[str, Any]) -> tuple[object, ...]:
    on_gpu = round(100 * model["size_vram"] / (model["size"] or 1))
    split = f"{100 - on_gpu}%/{on_gpu}% CPU/GPU"
    processor = {0: "100% CPU", 100: "100% GPU"}.get(on_gpu, split)
    left = (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)).total_seconds()
    until = "Forever" if left > _FOREVER_SECONDS else f"{_span(left)} from now"
    size, context = format_bytes(model["size"]), model.get("context_length", "")
    others = (f"{one['name']} ({format_bytes(one['size'])})" for one in model.get("partners", ()))
    return model["name"], size, processor, context, until, ", ".join(others)


def _generation(generation: dict[str, Any]) -> tuple[object, ...]:
    state = "paused on disk" if generation["on_disk"] else generation["state"]
    age = _span(datetime.now(UTC).timestamp() - generation["created"])
    return generation["id"], generation["model"], state, generation["tokens"], age


def _span(seconds: float) -> str:
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    unit, size = next((unit for unit in units if seconds >= unit[1]), ("second", 1))
    count = max(0, round(seconds / size))
    return f"{count} {unit}{'' if count == 1 else 's'}"
