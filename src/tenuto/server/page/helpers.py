"""Routes for the page alone. They are no part of the API, and change with the page."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from tenuto.core.errors import LimitError
from tenuto.core.events import ignore
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header
from tenuto.hardware.machine import Machine
from tenuto.hosting.embedder import kind_of
from tenuto.hosting.performance.this_machine import measured, read_this_machine
from tenuto.hosting.teams.fingerprint import UNPADDED
from tenuto.memory import planner
from tenuto.server.bodies import Body
from tenuto.server.catalog import look_up, readable_models, tagged
from tenuto.server.errors import HttpError, Json
from tenuto.server.service import ServiceDep
from tenuto.text.sandbox import FOR_MARKDOWN

_MOST_CHARS = 2**18
_TOKENIZER = ("model", "pre", "tokens")
_at_once = threading.BoundedSemaphore(8)  # so that they leave threads to the other routes

router = APIRouter(prefix="/api/page", include_in_schema=False)


class Source(Body):
    text: Annotated[str, Field(max_length=_MOST_CHARS)]


class Named(Body):
    model: str


@router.post("/markdown")
def markdown(body: Source) -> Response:
    with _a_turn():
        outcome, result = FOR_MARKDOWN.call(body.text)
    if outcome != "rendered":
        raise HttpError(400, f"This text {result}.")
    return Json({"blocks": result})


@router.get("/suggestions")
def suggested() -> Response:
    from tenuto.diagnose.suggestions import suggestions

    with _a_turn():
        return Json({"models": [one._asdict() for one in suggestions(_machine())]})


@router.post("/plan")
def plan(body: Named) -> Response:
    """What a model would take, from its header alone."""
    from tenuto.diagnose.plan.headers import find_subject

    with _a_turn():
        subject = find_subject(body.model, None, ignore, names_only=True)
        header, images_bytes = subject.header, subject.encoder_bytes
        planned = planner.plan(header, _machine(), LoadOptions(), encoder_bytes=images_bytes)
    facts: dict[str, Any] = {"size_bytes": header.size_bytes, "fits": planned.fits}
    facts["tokens_per_second"] = None if kind_of(header) else planned.forecast.tokens_per_second
    return Json({"name": body.model, "obstacle": subject.obstacle} | facts)


@router.post("/partners")
def partners(body: Named, service: ServiceDep) -> Response:
    """The smaller chat models, and those of them that can draft for this one."""
    main, models = look_up(service.store, body.model)[1], readable_models(service.store)
    writers = {tagged(entry.name): header for entry, header in models if not kind_of(header)}
    small = [name for name, header in writers.items() if header.size_bytes < main.size_bytes]
    drafts = [name for name in small if _tokenizer(writers[name]) == _tokenizer(main)]
    return Json({"small": small, "draft": drafts})


def _tokenizer(header: Header) -> tuple[object, ...]:
    """As far as a header tells it. The vocabulary of an untried file must not be loaded here."""
    kind, splitting, size = (header.metadata.get(f"tokenizer.ggml.{key}") for key in _TOKENIZER)
    return kind, splitting, isinstance(size, int) and size // UNPADDED


def _machine() -> Machine:
    return measured(read_this_machine())


@contextmanager
def _a_turn() -> Iterator[None]:
    if not _at_once.acquire(blocking=False):
        raise LimitError("The server is busy. Try again later.")
    try:
        yield
    finally:
        _at_once.release()
