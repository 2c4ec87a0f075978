"""Reranking, as Cohere's, Jina's and llama-server's clients ask for it."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from tenuto.hosting.reranker import Reranker
from tenuto.server.bodies import LeasingRequest
from tenuto.server.embeddings import MAX_INPUTS, with_encoder
from tenuto.server.errors import Json
from tenuto.server.replies import present
from tenuto.server.service import ServiceDep

router = APIRouter()


class RerankRequest(LeasingRequest):
    query: str
    documents: Annotated[list[Any], Field(max_length=MAX_INPUTS, description="Texts, or {text}")]
    top_n: Annotated[int, Field(ge=0)] = 0  # all
    return_documents: bool = False
    truncate: bool | None = None


@router.post("/v1/rerank")
@router.post("/api/rerank")
async def rerank(body: RerankRequest, request: Request, service: ServiceDep) -> Response:
    texts: list[Any] = [d.get("text") if isinstance(d, dict) else d for d in body.documents]
    work = partial(
        Reranker.rerank,
        query=body.query,
        documents=texts,
        top_n=body.top_n or None,
        truncate=body.truncate,
    )
    ranking = await with_encoder(service, request, body, Reranker, work)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in ranking.results
    ]
    usage = {"prompt_tokens": ranking.tokens, "total_tokens": ranking.tokens}
    reply = {"model": body.model, "object": "list", "results": results, "usage": usage}
    return Json(reply | present(truncated=ranking.truncated))
