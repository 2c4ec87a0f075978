"""What the embedding routes of all APIs share: the inputs, the lease, and the vectors as JSON."""

import asyncio
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from time import monotonic_ns
from typing import Annotated, Any, ClassVar

import numpy as np
from fastapi import Request
from pydantic import Field, SkipValidation
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from tenuto.core.errors import SettingsError
from tenuto.hosting.embedder import Embedder, Embeddings, check_embeds
from tenuto.server.bodies import LeasingRequest, Whole
from tenuto.server.catalog import look_up
from tenuto.server.errors import Json, dumps
from tenuto.server.service import Service
from tenuto.server.waiting import in_daemon, while_connected

MAX_INPUTS = 16384

Inputs = SkipValidation[str | list[str] | list[int] | list[list[int]]]  # the embedder checks it


class EmbeddingRequest(LeasingRequest):
    clamps_dimensions: ClassVar[bool] = True  # to the model's own, instead of refusing more

    truncate: bool | None = None  # all of a long text counts
    dimensions: Annotated[Whole, Field(ge=0)] = 0

    async def embed(
        self, service: Service, request: Request, texts: list[Any]
    ) -> tuple[Embeddings, int]:
        """Also returns the time at which the model was ready. It stops if the client leaves."""
        if computed := await while_connected(request.receive, self._embed(service, texts)):
            return computed
        raise ClientDisconnect

    async def _embed(self, service: Service, texts: list[Any]) -> tuple[Embeddings, int]:
        entry, header = await asyncio.to_thread(look_up, service.store, self.model)
        check_embeds(header, entry.name)
        if not texts and self.keep_alive == 0:
            await service.residents.stop(entry)
            return Embeddings(np.empty((0, 0), np.float32), 0, 0), monotonic_ns()
        with await service.residents.lease(entry, self.keep_alive) as lease:
            model, loaded, cancel = lease.resident.model, monotonic_ns(), threading.Event()
            assert isinstance(model, Embedder)
            most = model.dimensions if self.clamps_dimensions else self.dimensions
            width, cut = min(self.dimensions, most) or None, self.truncate
            work = partial(model.embed, texts, truncate=cut, dimensions=width, cancel=cancel)
            try:
                return await in_daemon(work), loaded
            finally:
                cancel.set()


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
