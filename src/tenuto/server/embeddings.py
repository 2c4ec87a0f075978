"""Texts as vectors, in Ollama's two shapes and in OpenAI's."""

import asyncio
import base64
import threading
from collections.abc import Awaitable, Iterable, Iterator
from functools import partial
from time import monotonic_ns
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request
from pydantic import Field, SkipValidation
from starlette.responses import Response

from tenuto.core.errors import SettingsError
from tenuto.hosting.embedder import Embedder, Embeddings, check_embeds
from tenuto.server.bodies import Body, KeepAlive, Whole
from tenuto.server.catalog import look_up
from tenuto.server.errors import Json, dumps
from tenuto.server.service import Served, Service
from tenuto.server.waiting import in_daemon, while_connected

MAX_INPUTS = 16384

Inputs = SkipValidation[str | list[str] | list[int] | list[list[int]]]  # the embedder checks it

router = APIRouter()


class Embedding(Body):
    model: Annotated[str, Field(min_length=1)]
    keep_alive: KeepAlive | None = None
    truncate: bool | None = None  # all of a long text counts
    dimensions: Annotated[Whole, Field(ge=0)] = 0


class Embed(Embedding):
    input: Inputs = ""


class LegacyEmbed(Embedding):
    prompt: str = ""


class OpenAiEmbed(Embedding):
    input: Inputs
    encoding_format: Literal["float", "base64", ""] = "float"


@router.post("/api/embed")
async def embed(body: Embed, request: Request, service: Served) -> Response:
    async def answer() -> Response:
        began, texts = monotonic_ns(), [] if body.input == "" else _inputs(body.input)
        result, loaded = await _embed(service, body, texts, at_most=True)
        counts = {
            "total_duration": monotonic_ns() - began,
            "load_duration": loaded - began,
            "prompt_eval_count": result.tokens,
        }
        others = {"model": body.model} | (counts if texts else {}) | _losses(result)
        return await asyncio.to_thread(_reply, others, "embeddings", _numbers(result))

    return await _unless_left(request, answer())


@router.post("/api/embeddings")
async def legacy_embed(body: LegacyEmbed, request: Request, service: Served) -> Response:
    async def answer() -> Response:
        result, _ = await _embed(service, body, [body.prompt] if body.prompt else [], at_most=True)
        return Json({"embedding": next(_numbers(result), [])} | _losses(result))

    return await _unless_left(request, answer())


@router.post("/v1/embeddings")
async def openai_embed(body: OpenAiEmbed, request: Request, service: Served) -> Response:
    async def answer() -> Response:
        if not (texts := _inputs(body.input)):
            raise SettingsError("input is empty. Give a text, or a list of texts.")
        result, _ = await _embed(service, body, texts, at_most=False)
        rows = _base64(result) if body.encoding_format == "base64" else _numbers(result)
        data = ({"object": "embedding", "embedding": row, "index": i} for i, row in enumerate(rows))
        usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
        others = {"object": "list", "model": body.model, "usage": usage} | _losses(result)
        return await asyncio.to_thread(_reply, others, "data", data)

    return await _unless_left(request, answer())


async def _embed(
    service: Service, body: Embedding, texts: list[Any], *, at_most: bool
) -> tuple[Embeddings, int]:
    """With the time at which the model was ready. `at_most` lets `dimensions` exceed its own."""
    entry, header = await asyncio.to_thread(look_up, service.store, body.model)
    check_embeds(header, entry.name)
    if not texts and body.keep_alive == 0:
        await service.residents.stop(entry)
        return Embeddings(np.empty((0, 0), np.float32), 0, 0), monotonic_ns()
    with await service.residents.lease(entry, body.keep_alive) as lease:
        model, loaded, cancel = lease.resident.model, monotonic_ns(), threading.Event()
        assert isinstance(model, Embedder)
        width = (min(body.dimensions, model.dimensions) if at_most else body.dimensions) or None
        work = partial(model.embed, texts, truncate=body.truncate, dimensions=width, cancel=cancel)
        try:
            return await in_daemon(work), loaded
        finally:
            cancel.set()


async def _unless_left(request: Request, answer: Awaitable[Response]) -> Response:
    return await while_connected(request.receive, answer) or Response(status_code=499)


def _inputs(value: object) -> list[Any]:
    """A list of numbers is one text's tokens."""
    if not isinstance(value, list) or (value and isinstance(value[0], int)):
        return [value]
    if len(value) > MAX_INPUTS:
        raise SettingsError(f"input has more than {MAX_INPUTS} texts. Send fewer at a time.")
    return value


def _losses(result: Embeddings) -> dict[str, int]:
    return {"truncated": result.truncated} if result.truncated else {}


def _numbers(result: Embeddings) -> Iterator[list[float]]:
    """Without the digits that widening a float32 makes up, which would double the reply."""
    return (row.astype(np.float64).round(9).tolist() for row in result.vectors)


def _base64(result: Embeddings) -> Iterator[str]:
    return (base64.b64encode(row.astype("<f4").tobytes()).decode() for row in result.vectors)


def _reply(others: dict[str, Any], key: str, items: Iterable[object]) -> Response:
    """Item by item: one call for all would keep the GIL, and so stop every stream."""
    text = f'{dumps(others)[:-1]},"{key}":[{",".join(map(dumps, items))}]}}'
    return Response(text.encode(errors="replace"), media_type=Json.media_type)
