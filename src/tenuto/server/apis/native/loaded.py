"""/api/loaded: what `tenuto.connect` asks of a model besides text."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from tenuto.api.model import LoadedModel
from tenuto.core.messages import json_value
from tenuto.core.team import as_json
from tenuto.server.bodies import Body, Context, KeepAlive, Tokens
from tenuto.server.errors import Json
from tenuto.server.service import Service, ServiceDep

MAX_TOKENIZE_CHARS = 2**20  # no context bounds this work, and it cannot be stopped

router = APIRouter(prefix="/api/loaded")


class ModelRequest(Body):
    model: Annotated[str, Field(min_length=1)]
    keep_alive: KeepAlive | None = None
    num_ctx: Context = 0

    async def answer(self, service: Service, work: Callable[[LoadedModel], object]) -> Response:
        """An answer usually follows, so even a `keep_alive` of 0 does not unload the model yet."""
        keep_alive, context = self.keep_alive or None, self.num_ctx or None
        return Json(await service.dispatcher.using(self.model, work, keep_alive, context))


class TokenizeRequest(ModelRequest):
    text: Annotated[str, Field(max_length=MAX_TOKENIZE_CHARS)]
    markers: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Annotated[Tokens, Field(max_length=MAX_TOKENIZE_CHARS)]


@router.post("/describe")
async def describe(body: ModelRequest, service: ServiceDep) -> Response:
    return await body.answer(service, _description)


@router.post("/stats")
async def stats(body: ModelRequest, service: ServiceDep) -> Response:
    return await body.answer(service, lambda model: asdict(model.stats()))


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, service: ServiceDep) -> Response:
    return await body.answer(
        service, lambda model: {"tokens": model.tokenize(body.text, markers=body.markers)}
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: ServiceDep) -> Response:
    return await body.answer(service, lambda model: {"text": model.detokenize(body.tokens)})


def _description(model: LoadedModel) -> dict[str, Any]:
    names = ("name", "system", "context", "threads", "kernels", "exact")
    defaults = json_value(as_json(vars(model.defaults)), "The defaults")
    return {name: getattr(model, name) for name in names} | {"defaults": defaults}
