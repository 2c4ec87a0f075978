"""Ways to wait that asyncio lacks."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from starlette.types import Receive

from tenuto.api.remote.threads import in_background

_T = TypeVar("_T")


class Signal:
    """Wakes those who are waiting now. It remembers nothing, so look first, and then wait."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def send(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, timeout: float | None = None) -> bool:
        """False, if the time ran out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                return await self._event.wait()
        return False


async def uninterrupted(work: Awaitable[_T]) -> _T:
    """Delays a cancellation until `work` has ended. For work in a thread, which cannot stop."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError, Exception):
                await asyncio.shield(task)
        raise


async def while_connected(receive: Receive, work: Awaitable[_T]) -> _T | None:
    """Cancels `work` if the client leaves. The request's body must have been read."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task, watch = asyncio.ensure_future(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        task.cancel()
        watch.cancel()


def in_daemon(work: Callable[[], _T]) -> "asyncio.Future[_T]":
    """Like `to_thread`, for what may hang: it takes no worker, and does not delay the exit."""
    return asyncio.wrap_future(in_background(work))
