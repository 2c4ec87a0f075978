"""One replica: a whole server, but for the socket and the guard."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from starlette.types import Message, Receive, Scope, Send

from tenuto.core.errors import LimitError, TenutoError
from tenuto.hardware import heap
from tenuto.hardware.cpu import default_threads
from tenuto.hosting.performance.this_machine import read_this_machine
from tenuto.memory.profile import budget_bytes
from tenuto.server.apis import error_response
from tenuto.server.apis.openai.responses.stored import StoredResponses
from tenuto.server.app import create_routes
from tenuto.server.config import Config
from tenuto.server.errors import FAILURE, expected, request_id
from tenuto.server.logs import LOGGERS
from tenuto.server.replicas.messages import News, Relayed
from tenuto.server.requests.delivery import DELIVERY, Place, TranscriptResponse
from tenuto.server.service import Service

LOST = LimitError("The replica that was answering has gone. Ask again.")

# A message through Ray costs as much as a small model's token, so a busy replica gathers chunks.
_NEWS_PER_SECOND, _LONGEST_GAP_SECONDS = 30, 0.5
_LOOK_SECONDS = 0.1


class _Records(logging.Handler):
    """The log goes to the front with the next news, so that there is one."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting = deque[logging.LogRecord](maxlen=1000)

    def emit(self, record: logging.LogRecord) -> None:
        plain = record.args if isinstance(record.args, dict) else None
        own = {"msg": record.msg if plain else record.getMessage(), "args": plain, "exc_info": None}
        self._waiting.append(logging.makeLogRecord(vars(record) | own))

    def taken(self) -> list[logging.LogRecord]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]


class Replica:
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        heap.limit_retention()
        _keep_rays_port_on_loopback()
        self._tag, self._records = serve.get_replica_context().replica_tag, _Records()
        for logger in map(logging.getLogger, LOGGERS):
            logger.setLevel(config.log_level.upper())
            logger.handlers, logger.propagate = [self._records], False
        self._service = Service(_with_its_share(config))
        self._app = create_routes(self._service)
        self._hands_on = False
        await self._service.preload()
        self._draining = asyncio.create_task(self._drain_when_told(_is_being_stopped()))

    async def __del__(self) -> None:
        if hasattr(self, "_draining"):
            await self._draining
            await self._service.residents.close()

    def check_health(self) -> None:
        if any(r.hangs(self._service.config.stall_seconds) for r in self._service.residents.all):
            raise RuntimeError("A step hangs.")

    async def stop(self, *, hurry: bool) -> News:
        """With the front: answers end as they do when a single server shuts down."""
        await self._service.requests.drain(lambda: hurry)
        return News(self._tag, records=self._records.taken())

    async def holds(self, name: str) -> tuple[str, bool | None]:
        """Whether a generation or a stored response is here. None: it will take none."""
        is_stored = name.startswith("resp_") and self._service.own(StoredResponses).get(name)
        is_here = bool(is_stored) or self._service.requests.has(name)
        return self._tag, None if self._hands_on else is_here

    async def whole(self, call: Relayed) -> list[News]:
        return [news async for news in self.stream(call)]

    async def stream(self, call: Relayed) -> AsyncIterator[News]:
        """Ray cancels this when the client has left."""
        scope: Scope = dict(call.scope)
        waiting: list[Message] = []
        unread = [{"type": "http.request", "body": call.body}]
        has_news, has_left = asyncio.Event(), asyncio.Event()
        is_leaving = False

        def moved() -> Place | None:
            return scope[DELIVERY].stopped_at if self._hands_on and DELIVERY in scope else None

        async def receive() -> Message:
            if not unread:
                await has_left.wait()
            return unread.pop() if unread else {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            nonlocal is_leaving
            is_leaving |= self._hands_on and message.get("status") == 503
            if not (is_leaving or moved()):
                waiting.append(message)
                has_news.set()

        work = asyncio.create_task(self._answer(call, scope, receive, send))
        work.add_done_callback(lambda _: has_news.set())
        try:
            while await has_news.wait() and not work.done():
                has_news.clear()
                if "status" not in waiting[-1] and not waiting[-1].get("more_body"):
                    continue  # the front stops listening at the reply's end, so that goes last
                news = News(self._tag, waiting.copy(), self._records.taken())
                waiting.clear()
                has_begun = news.messages[0]["type"] == "http.response.start"
                if has_begun and DELIVERY in scope:
                    news.last_words = scope[DELIVERY].last_words(LOST)
                yield news
                if not has_begun:
                    gap = len(self._service.requests.working) / _NEWS_PER_SECOND
                    await asyncio.wait([work], timeout=min(gap, _LONGEST_GAP_SECONDS))
            await asyncio.sleep(0.002)  # for the line that the log gets at an answer's end
            last = News(self._tag, waiting, self._records.taken(), is_last=True, moved=moved())
            last.route = getattr(scope.get("route"), "path", "")
            last.failure, last.is_leaving = scope.get(FAILURE, ""), is_leaving
            if last.moved:
                last.last_words = scope[DELIVERY].last_words(LOST)
            yield last
        finally:
            has_left.set()

    async def _answer(self, call: Relayed, scope: Scope, receive: Receive, send: Send) -> None:
        request_id.set(call.request_id)
        try:
            if call.place:
                await receive()
                await (await self._go_on(call.place))(scope, receive, send)
            else:
                await self._app(scope, receive, send)
        except Exception as error:
            with suppress(TenutoError):
                await error_response(scope, expected(error))(scope, receive, send)

    async def _go_on(self, place: Place) -> TranscriptResponse:
        requests = self._service.requests
        requests.check_open()
        request = await requests.find(place.generation_id)
        if place.was_running:
            await request.resume()
        return TranscriptResponse.going_on(request, self._service.config.heartbeat_seconds, place)

    async def _drain_when_told(self, is_told: Callable[[], bool]) -> None:
        """Ray waits for the calls to end, which a paused answer's never would."""
        while not is_told():
            await asyncio.sleep(_LOOK_SECONDS)
        self._hands_on = not self._service.requests.stopping
        await self._service.requests.drain(lambda: True)


def _is_being_stopped() -> Callable[[], bool]:
    """Ray Serve has no call for this, which is why its version is pinned."""
    [actor] = ray._private.worker.global_worker.actors.values()
    assert not actor._replica_impl._shutting_down
    return lambda: actor._replica_impl._shutting_down


def _keep_rays_port_on_loopback() -> None:
    """Each replica opens one on every address, for a kind of call that we do not make."""
    module: Any = sys.modules["ray.serve._private.replica"]
    bind = module.add_port_to_grpc_server
    module.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")


def _with_its_share(config: Config) -> Config:
    """By default, as large a share of its machine's memory as it has of the cores."""
    options = config.options
    share = 1 if options.memory_limit else min(1, (options.threads or 1) / default_threads())
    limit = int(share * budget_bytes(read_this_machine(), options))
    return replace(config, options=replace(options, memory_limit=limit))
