"""The routes of llama-server that editors use: /infill, /tokenize and /detokenize."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import ContextOverflowError, SettingsError, TenutoError
from tenuto.core.events import Text
from tenuto.hosting.host import Host
from tenuto.server.bodies import Body, Count, GenerationRequest, LeasingRequest, Tokens
from tenuto.server.config import MAX_TOKENIZE_CHARS
from tenuto.server.errors import message_of, status_of
from tenuto.server.replies import EVENTS, NO_TEXT, Object, ReplyFormat, sse
from tenuto.server.service import HttpApi, Service, ServiceDep

router = APIRouter()


def llama_error(error: TenutoError, field: str | None = None) -> Object:
    status = status_of(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    body: Object = {"code": status, "message": message_of(error, field), "type": kind}
    if isinstance(error, ContextOverflowError):
        counts = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
        body |= {"type": "exceed_context_size_error", **counts}
    return {"error": body}


API = HttpApi(
    prefixes=("/infill", "/tokenize", "/detokenize"),
    routers=(router,),
    error_body=llama_error,
    error_name="LlamaServerError",
    fields={"max_tokens": ("n_predict",), "messages": ("input_prefix",)},
)


class InfillReply(ReplyFormat):
    name = "llama.infill"
    media_type = "text/event-stream"

    def chunk(self, choice: int, chunk: Text = NO_TEXT, **fields: object) -> str:
        return sse(self._object(chunk) | fields | self._tell_preview())

    def ending(self) -> str:
        return sse(self._object(NO_TEXT) | self._summary())

    def failure(self, error: TenutoError) -> str:
        return sse(llama_error(error))

    def whole(self) -> Object:
        return self._object(self.transcript.as_one_chunk()) | self._summary()

    def _object(self, chunk: Text) -> Object:
        return {"index": 0, "content": chunk.text, "tokens": chunk.tokens, "stop": False}

    def _summary(self) -> Object:
        result, usage = self.transcript.results[0], self.transcript.usage()
        kind = "word" if result.stop else "eos" if result.finish_reason == "stop" else "limit"
        return {
            "model": self.spec.model,
            "stop": True,
            "stop_type": kind,
            "stopping_word": result.stop,
            "truncated": False,
            "tokens_evaluated": usage.prompt,
            "tokens_cached": usage.cached,
            "tokens_predicted": usage.answer,
            **self._extensions(),
        }


class ExtraFile(Body):
    filename: str = ""
    text: str


class InfillRequest(GenerationRequest):
    reply_format = InfillReply

    model: str = ""
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Annotated[list[ExtraFile], Field(fail_fast=True)] = []
    prompt: str = ""  # the current line, up to the cursor
    n_predict: Count | None = None

    @property
    def limit(self) -> int | None:
        return self.n_predict

    def begin(self, model: LoadedModel, choice: int) -> Reply:
        chunks: dict[str, list[str]] = {}
        for extra in self.input_extra:
            chunks.setdefault(extra.filename, []).append(extra.text)
        files = {name: "\n".join(texts) for name, texts in chunks.items()}
        prefix = self.input_prefix + self.prompt
        return model.complete(prefix, suffix=self.input_suffix, files=files, **self.changes())


class ContentRequest(LeasingRequest):
    model: str = ""
    content: Annotated[str, Field(max_length=MAX_TOKENIZE_CHARS)] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def tokens(self, model: LoadedModel) -> list[Any]:
        tokens = model.tokenize(self.content, markers=self.parse_special, bos=self.add_special)
        if not self.with_pieces:
            return tokens
        return [
            {"id": n, "piece": _piece(b)} for n, b in zip(tokens, model.pieces(tokens), strict=True)
        ]


class TokensRequest(LeasingRequest):
    model: str = ""
    tokens: Annotated[Tokens, Field(max_length=MAX_TOKENIZE_CHARS)] = []

    def content(self, model: LoadedModel) -> str:
        return b"".join(model.pieces(self.tokens)).decode(errors="replace")


@router.post("/infill", responses=EVENTS)
async def infill(body: InfillRequest, service: ServiceDep) -> Response:
    body.model = body.model or await _obvious_model(service)
    return await service.answer(body)


@router.post("/tokenize")
async def to_tokens(body: ContentRequest, service: ServiceDep) -> Response:
    body.model = body.model or await _obvious_model(service)
    return await service.ask(body, 0, lambda model: {"tokens": body.tokens(model)})


@router.post("/detokenize")
async def to_content(body: TokensRequest, service: ServiceDep) -> Response:
    body.model = body.model or await _obvious_model(service)
    return await service.ask(body, 0, lambda model: {"content": body.content(model)})


async def _obvious_model(service: Service) -> str:
    """These clients often name none, since llama-server has just one."""
    loaded = [r.entry for r in service.residents.all if isinstance(r.model, Host)]
    if len(entries := loaded or await asyncio.to_thread(service.store.list)) != 1:
        raise SettingsError("model is required, unless the server has one, or has one loaded.")
    return entries[0].name


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
