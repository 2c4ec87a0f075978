"""What the embedding routes of all APIs share: the inputs, the lease, and the vectors as JSON."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import monotonic_ns
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from fastapi import Request
from pydantic import Field, SkipValidation
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from tenuto.core.errors import SettingsError
from tenuto.hosting.embedder import Embedder, Embeddings
from tenuto.hosting.encoder import TextEncoder
from tenuto.server.bodies import LeasingRequest, Whole
from tenuto.server.catalog import look_up
from tenuto.server.errors import Json, dumps
from tenuto.server.service import Service
from tenuto.server.waiting import in_daemon, while_connected

MAX_INPUTS = 16384

_T = TypeVar("_T")

Inputs = SkipValidation[str | list[str] | list[int] | list[list[int]]]  # the embedder checks it


class EmbeddingRequest(LeasingRequest):
    clamps_dimensions: ClassVar[bool] = True  # to the model's own, instead of refusing more

    truncate: bool | None = None  # all of a long text counts
    dimensions: Annotated[Whole, Field(ge=0)] = 0

    async def embed(
        self, service: Service, request: Request, texts: list[Any]
    ) -> tuple[Embeddings, int]:
        """Also returns the time at which the model was ready. It stops if the client leaves."""
        if not texts and self.keep_alive == 0:
            entry, header = await asyncio.to_thread(look_up, service.store, self.model)
            Embedder.check(header, entry.name)
            await service.residents.stop(entry)
            return Embeddings(np.empty((0, 0), np.float32), 0, 0), monotonic_ns()

        def work(model: Embedder, cancel: threading.Event) -> tuple[Embeddings, int]:
            most = model.dimensions if self.clamps_dimensions else self.dimensions
            width, cut, loaded = min(self.dimensions, most) or None, self.truncate, monotonic_ns()
            return model.embed(texts, truncate=cut, dimensions=width, cancel=cancel), loaded

        return await with_encoder(service, request, self, Embedder, work)


async def with_encoder(
    service: Service,
    request: Request,
    body: LeasingRequest,
    kind: type[TextEncoder],
    work: Callable[..., _T],
) -> _T:
    """Calls `work(model, cancel=...)` in a thread. It stops if the client leaves."""

    async def leased() -> _T:
        entry, header = await asyncio.to_thread(look_up, service.store, body.model)
        kind.check(header, entry.name)
        with await service.residents.lease(entry, body.keep_alive) as lease:
            cancel = threading.Event()
            try:
                return await in_daemon(partial(work, lease.resident.model, cancel=cancel))
            finally:
                cancel.set()

    if result := await while_connected(request.receive, leased()):
        return result
    raise ClientDisconnect


def as_inputs(value: object) -> list[Any]:
    """A list of numbers is one text's tokens."""
    if not isinstance(value, list) or (value and isinstance(value[0], int)):
        return [value]
    if len(value) > MAX_INPUTS:
        raise SettingsError(f"input has more than {MAX_INPUTS} texts. Send fewer at a time.")
    return value


def as_floats(result: Embeddings) -> Iterator[list[float]]:
    """Without the digits that widening a float32 makes up, which would double the reply."""
    return (row.astype(np.float64).round(9).tolist() for row in result.vectors)


def list_response(others: dict[str, Any], key: str, items: Iterable[object]) -> Response:
    """Encodes item by item, since one call for all would keep the GIL and stop every stream."""
    text = f'{dumps(others)[:-1]},"{key}":[{",".join(map(dumps, items))}]}}'
    return Response(text, media_type=Json.media_type)
