"""/api/embed, and the older /api/embeddings."""

import asyncio
from time import monotonic_ns

from fastapi import APIRouter, Request
from starlette.responses import Response

from tenuto.server.embeddings import (
    EmbeddingRequest,
    Inputs,
    as_floats,
    as_inputs,
    compute_embeddings,
    list_response,
    truncation_count,
    unless_disconnected,
)
from tenuto.server.errors import Json
from tenuto.server.service import ServiceDep

router = APIRouter(prefix="/api")


class OllamaEmbedRequest(EmbeddingRequest):
    input: Inputs = ""


class LegacyEmbedRequest(EmbeddingRequest):
    prompt: str = ""


@router.post("/embed")
async def embed(body: OllamaEmbedRequest, request: Request, service: ServiceDep) -> Response:
    async def answer() -> Response:
        began, texts = monotonic_ns(), [] if body.input == "" else as_inputs(body.input)
        result, loaded = await compute_embeddings(service, body, texts, at_most=True)
        counts = {
            "total_duration": monotonic_ns() - began,
            "load_duration": loaded - began,
            "prompt_eval_count": result.tokens,
        }
        others = {"model": body.model} | (counts if texts else {}) | truncation_count(result)
        return await asyncio.to_thread(list_response, others, "embeddings", as_floats(result))

    return await unless_disconnected(request, answer())


@router.post("/embeddings")
async def legacy_embed(body: LegacyEmbedRequest, request: Request, service: ServiceDep) -> Response:
    async def answer() -> Response:
        result, _ = await compute_embeddings(
            service, body, [body.prompt] if body.prompt else [], at_most=True
        )
        return Json({"embedding": next(as_floats(result), [])} | truncation_count(result))

    return await unless_disconnected(request, answer())
