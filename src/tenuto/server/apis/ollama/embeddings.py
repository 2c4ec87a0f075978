"""/api/embed, and the older /api/embeddings."""

import asyncio
from time import monotonic_ns

from fastapi import APIRouter, Request
from starlette.responses import Response

from tenuto.server.embeddings import EmbeddingRequest, Inputs, as_floats, as_inputs, list_response
from tenuto.server.errors import Json
from tenuto.server.replies import present
from tenuto.server.service import ServiceDep

router = APIRouter(prefix="/api")


class OllamaEmbedRequest(EmbeddingRequest):
    input: Inputs = ""


class LegacyEmbedRequest(EmbeddingRequest):
    prompt: str = ""


@router.post("/embed")
async def embed(body: OllamaEmbedRequest, request: Request, service: ServiceDep) -> Response:
    began, texts = monotonic_ns(), [] if body.input == "" else as_inputs(body.input)
    result, loaded = await body.embed(service, request, texts)
    counts = {
        "total_duration": monotonic_ns() - began,
        "load_duration": loaded - began,
        "prompt_eval_count": result.tokens,
    }
    others = {"model": body.model} | (counts if texts else {}) | present(truncated=result.truncated)
    return await asyncio.to_thread(list_response, others, "embeddings", as_floats(result))


@router.post("/embeddings")
async def legacy_embed(body: LegacyEmbedRequest, request: Request, service: ServiceDep) -> Response:
    result, _ = await body.embed(service, request, [body.prompt] if body.prompt else [])
    return Json({"embedding": next(as_floats(result), [])} | present(truncated=result.truncated))
