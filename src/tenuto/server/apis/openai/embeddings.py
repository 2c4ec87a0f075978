"""/v1/embeddings."""

import asyncio
import base64
from collections.abc import Iterator
from typing import Literal

from fastapi import APIRouter, Request
from starlette.responses import Response

from tenuto.core.errors import SettingsError
from tenuto.hosting.embedder import Embeddings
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
from tenuto.server.service import ServiceDep

router = APIRouter(prefix="/v1")


class OpenAiEmbedRequest(EmbeddingRequest):
    input: Inputs
    encoding_format: Literal["float", "base64", ""] = "float"


@router.post("/embeddings")
async def openai_embed(body: OpenAiEmbedRequest, request: Request, service: ServiceDep) -> Response:
    async def answer() -> Response:
        if not (texts := as_inputs(body.input)):
            raise SettingsError("input is empty. Give a text, or a list of texts.")
        result, _ = await compute_embeddings(service, body, texts, at_most=False)
        rows = _base64(result) if body.encoding_format == "base64" else as_floats(result)
        data = ({"object": "embedding", "embedding": row, "index": i} for i, row in enumerate(rows))
        usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
        others = {"object": "list", "model": body.model, "usage": usage} | truncation_count(result)
        return await asyncio.to_thread(list_response, others, "data", data)

    return await unless_disconnected(request, answer())


def _base64(result: Embeddings) -> Iterator[str]:
    return (base64.b64encode(row.astype("<f4").tobytes()).decode() for row in result.vectors)
