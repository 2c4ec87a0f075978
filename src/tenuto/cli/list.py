"""`tenuto list`."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

from typer import Option

from tenuto.cli.layout import table
from tenuto.cli.options import Json

Trash = Annotated[bool, Option("--trash", help="Instead, those that were replaced or removed.")]


def list_models(trash: Trash = False, as_json: Json = False) -> None:
    """List the models on this machine, Ollama's and LM Studio's included."""
    from tenuto.api.display import Display
    from tenuto.core.errors import ModelFileError
    from tenuto.core.events import Notice
    from tenuto.formats.header import read_header
    from tenuto.store import Store
    from tenuto.store.summary import summarize

    if trash:
        return _list_trash(as_json)
    models = []
    with Display() as display:
        for entry in Store().list(display):
            try:
                models.append(summarize(entry, read_header(entry.path)))
            except ModelFileError as error:
                display(Notice(f"{entry.name} is left out. {error}"))
        if not models and not as_json:
            display(Notice("There are no models yet. Try: tenuto run smollm2:360m"))
    return print(json.dumps(models, indent=2) if as_json else table(_rows(models)))


def _list_trash(as_json: bool) -> None:
    from tenuto.store import Store

    models = [
        {
            "name": entry.name,
            "source": entry.source,
            "kept_until": datetime.fromtimestamp(end).astimezone().isoformat(timespec="seconds"),
        }
        for entry, end in sorted(Store().trash.all(), key=lambda pair: -pair[1])
    ]
    rows = [("NAME", "SOURCE", "KEPT UNTIL"), *(tuple(model.values()) for model in models)]
    print(json.dumps(models, indent=2) if as_json else table(rows))


def _rows(models: list[dict[str, Any]]) -> Sequence[Sequence[str]]:
    from tenuto.core.units import format_bytes

    heading = "TEAM" if any(model["team"] for model in models) else ""
    rows = [("NAME", "PARAMETERS", "QUANTIZATION", "SIZE", "MODIFIED", "OWNER", heading)]
    for model in models:
        name, size = model["name"], format_bytes(model["size_bytes"])
        day = model["modified_at"].partition("T")[0]
        kind = (model["parameter_size"], model["quantization"])
        rows.append((name, *kind, size, day, model["owner"], _company(model["team"])))
    return rows


def _company(team: dict[str, Any] | None) -> str:
    return f"with {', '.join(team['partners']) or 'no other model'}" if team else ""
