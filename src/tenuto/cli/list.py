"""`tenuto list`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

from tenuto.api.display import Display
from tenuto.cli.layout import print_report, table
from tenuto.cli.options import Json, option
from tenuto.core.errors import ModelFileError
from tenuto.core.events import Notice
from tenuto.core.units import format_bytes

Trash = Annotated[bool, option("--trash", "Instead, those that were replaced or removed.")]


def command(trash: Trash = False, as_json: Json = False) -> None:
    """List the models on this machine, Ollama's and LM Studio's included."""
    from tenuto.formats.header import read_header
    from tenuto.store import Store
    from tenuto.store.summary import summarize

    if trash:
        ends = sorted(Store().trash.all(), key=lambda pair: -pair[1])
        models = [{"name": e.name, "source": e.source, "kept_until": _time(end)} for e, end in ends]
        rows = [("NAME", "SOURCE", "KEPT UNTIL"), *(model.values() for model in models)]
        return print_report(as_json, models, table(rows))
    models = []
    with Display() as display:
        for entry in Store().list(display):
            try:
                models.append(summarize(entry, read_header(entry.path)))
            except ModelFileError as error:
                display(Notice(f"{entry.name} is left out. {error}"))
        if not models and not as_json:
            display(Notice("There are no models yet. Try: tenuto run smollm2:360m"))
    return print_report(as_json, models, table(_rows(models)))


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def _rows(models: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    heading = "TEAM" if any(model["team"] for model in models) else ""
    yield "NAME", "PARAMETERS", "QUANTIZATION", "SIZE", "MODIFIED", "OWNER", heading
    for model in models:
        size, day = format_bytes(model["size_bytes"]), model["modified_at"].partition("T")[0]
        kind, team = (model["parameter_size"], model["quantization"]), model["team"]
        partners = f"with {', '.join(team['partners']) or 'no other model'}" if team else ""
        yield model["name"], *kind, size, day, model["owner"], partners
