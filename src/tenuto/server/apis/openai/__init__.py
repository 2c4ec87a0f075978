"""OpenAI's API, under /v1: all its routes. Each kind of text has a file for request and reply."""

import asyncio
import base64
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import APIRouter, Request
from starlette.responses import Response

from tenuto.core.errors import SettingsError
from tenuto.formats.header import Header
from tenuto.hosting.embedder import Embeddings
from tenuto.server.apis import rerank
from tenuto.server.apis.openai import responses
from tenuto.server.apis.openai.common import openai_error
from tenuto.server.apis.openai.completions import ChatCompletionRequest, TextCompletionRequest
from tenuto.server.catalog import look_up, modified_at, readable_models, tagged
from tenuto.server.embeddings import EmbeddingRequest, Inputs, as_floats, as_inputs, list_response
from tenuto.server.errors import Json
from tenuto.server.replies import EVENTS, Object, present
from tenuto.server.service import HttpApi, ServiceDep
from tenuto.store import ModelEntry

router = APIRouter(prefix="/v1")

API = HttpApi(
    prefixes=("/v1",),
    routers=(router, responses.router, rerank.router),
    error_body=openai_error,
    error_name="OpenAiError",
    fields={
        "max_tokens": ("max_completion_tokens", "max_output_tokens", "max_tokens"),
        "messages": ("messages", "input", "prompt"),
        "format": ("response_format", "text.format"),
        "think": ("reasoning_effort", "reasoning.effort"),
        "repeat_penalty": ("repetition_penalty", "repeat_penalty"),
        "top_logprobs": ("top_logprobs", "logprobs"),
    },
)


@router.post("/chat/completions", responses=EVENTS)
async def chat(body: ChatCompletionRequest, service: ServiceDep) -> Response:
    return await service.answer(body)


@router.post("/completions", responses=EVENTS)
async def complete(body: TextCompletionRequest, service: ServiceDep) -> Response:
    return await service.answer(body)


class OpenAiEmbedRequest(EmbeddingRequest):
    clamps_dimensions = False

    input: Inputs
    encoding_format: Literal["float", "base64", ""] = "float"


@router.post("/embeddings")
async def openai_embed(body: OpenAiEmbedRequest, request: Request, service: ServiceDep) -> Response:
    if not (texts := as_inputs(body.input)):
        raise SettingsError("input is empty. Give a text, or a list of texts.")
    result, _ = await body.embed(service, request, texts)
    rows = _base64(result) if body.encoding_format == "base64" else as_floats(result)
    data = ({"object": "embedding", "embedding": row, "index": i} for i, row in enumerate(rows))
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    others: Object = {"object": "list", "model": body.model, "usage": usage}
    others |= present(truncated=result.truncated)
    return await asyncio.to_thread(list_response, others, "data", data)


def _base64(result: Embeddings) -> Iterator[str]:
    return (base64.b64encode(row.astype("<f4").tobytes()).decode() for row in result.vectors)


@router.get("/models")
def models(service: ServiceDep) -> Response:
    found = readable_models(service.store)
    data = [_listing(tagged(entry.name), entry, header) for entry, header in found]
    return Json({"object": "list", "data": data})


@router.get("/models/{name:path}")
def model(name: str, service: ServiceDep) -> Response:
    return Json(_listing(name, *look_up(service.store, name)))


def _listing(name: str, entry: ModelEntry, header: Header) -> dict[str, Any]:
    folders = tagged(entry.name).rpartition(":")[0].split("/")[:-1]
    owner = folders[-1] if folders else "library"
    return {"id": name, "object": "model", "created": int(modified_at(header)), "owned_by": owner}
