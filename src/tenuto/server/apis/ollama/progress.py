"""A long task of the store as a reply: lines of progress in Ollama's shape, or only its outcome."""

import asyncio
import hashlib
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeAlias

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tenuto.core.errors import LimitError, TenutoError
from tenuto.core.events import Notice, Progress, Report
from tenuto.server.apis.ollama.errors import ollama_error
from tenuto.server.errors import FAILURE, ErrorResponse, Json, expected
from tenuto.server.redaction import reason_of
from tenuto.server.replies import json_line
from tenuto.server.waiting import while_connected

Line: TypeAlias = dict[str, Any]

MAX_TASKS = 16

_SUCCESS = {"status": "success"}
_places = threading.BoundedSemaphore(MAX_TASKS)


class _ClientLeftError(Exception):
    pass


class ProgressResponse(Response):
    """Runs `work` in a thread. If the client leaves, the next report raises, and so ends it."""

    def __init__(
        self, work: Callable[[Report], object], opening: str, stream: bool, heartbeat_seconds: float
    ) -> None:
        super().__init__()
        self._work, self._opening = work, {"status": opening}
        self._stream, self._heartbeat_seconds = stream, heartbeat_seconds
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[Line | TenutoError] = asyncio.Queue()
        self._left = False
        self._notices: list[str] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _places.acquire(blocking=False):
            raise LimitError(f"{MAX_TASKS} models are being pulled or created. Try again later.")
        run = partial(copy_context().run, self._run)  # which has the request's id, for the log
        threading.Thread(target=run, name="tenuto-store", daemon=True).start()
        try:
            await while_connected(receive, self._deliver(scope, receive, send))
        finally:
            self._left = True

    def _run(self) -> None:
        try:
            self._work(self._report)
            self._tell({"status": "writing manifest"})
            self._tell(_SUCCESS)
        except _ClientLeftError:
            pass
        except Exception as error:
            self._tell(expected(error))
        finally:
            _places.release()

    def _report(self, event: Progress | Notice) -> None:
        if self._left:
            raise _ClientLeftError
        if isinstance(event, Notice):
            self._notices.append(event.text)
        self._tell({"status": event.text} if isinstance(event, Notice) else _progress_line(event))

    def _tell(self, news: Line | TenutoError) -> None:
        with suppress(RuntimeError):  # the server has ended
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A failure before the first line has its own status; later, it is the last line."""
        begun = False
        async for news in self._until_the_end():
            if isinstance(news, TenutoError) and not begun:
                return await ErrorResponse(news, ollama_error(news))(scope, receive, send)
            if isinstance(news, TenutoError):
                scope[FAILURE] = reason_of(news)
            if not self._stream:
                continue
            lines = [ollama_error(news) if isinstance(news, TenutoError) else news]
            if not begun:
                headers = [(b"content-type", b"application/x-ndjson")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                begun, lines = True, [self._opening, *lines]
            body = "".join(map(json_line, lines)).encode(errors="replace")
            await send({"type": "http.response.body", "body": body, "more_body": True})
        if begun:
            return await send({"type": "http.response.body"})
        notices = {"notices": self._notices} if self._notices else {}
        return await Json(_SUCCESS | notices)(scope, receive, send)

    async def _until_the_end(self) -> AsyncIterator[Line | TenutoError]:
        """While nothing happens the last line is repeated, so that no client times out."""
        news: Line | TenutoError = self._opening
        while not (news is _SUCCESS or isinstance(news, TenutoError)):
            with suppress(TimeoutError):
                async with asyncio.timeout(self._heartbeat_seconds):
                    news = await self._news.get()
            yield news


def _progress_line(progress: Progress) -> Line:
    """Clients draw a bar for each digest, so each stage gets one of its own."""
    digest = hashlib.sha256(progress.task.encode(errors="replace")).hexdigest()
    status = f"pulling {digest[:12]}" if progress.task.startswith("Downloading") else progress.task
    total = {"total": progress.total_bytes} if progress.total_bytes else {}
    return {
        "status": status,
        "digest": f"sha256:{digest}",
        **total,
        "completed": progress.done_bytes,
    }
