"""Anthropic's Messages API."""

from fastapi import APIRouter
from starlette.responses import Response

from tenuto.server.apis.anthropic.reply import anthropic_error
from tenuto.server.apis.anthropic.request import MessagesRequest
from tenuto.server.replies import EVENTS
from tenuto.server.service import HttpApi, ServiceDep

router = APIRouter(prefix="/v1/messages")

API = HttpApi(
    prefixes=(router.prefix,),
    routers=(router,),
    error_body=anthropic_error,
    error_name="AnthropicError",
    fields={"stop": ("stop_sequences",), "format": ("output_config.format", "output_format")},
)


@router.post("", responses=EVENTS)
async def create_message(body: MessagesRequest, service: ServiceDep) -> Response:
    return await service.answer(body)


@router.post("/count_tokens")
async def count_tokens(body: MessagesRequest, service: ServiceDep) -> Response:
    return await service.ask(body, body.num_ctx, lambda model: {"input_tokens": body.count(model)})
