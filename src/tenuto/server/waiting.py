"""Ways to wait that asyncio lacks."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from starlette.types import Receive

_T = TypeVar("_T")


class Signal:
    """Wakes those who are waiting now. It remembers nothing, so look first, and then wait."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[bool], None] = {}  # in order

    def send(self) -> None:
        woken, self._waiting = self._waiting, {}
        for waiter in woken:
            _settle(waiter, True)

    async def wait(self, timeout: float | None = None) -> bool:
        """False, if the time ran out."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiting[waiter] = None
        timer = None if timeout is None else loop.call_later(timeout, _settle, waiter, False)
        try:
            return bool(await waiter)
        finally:
            self._waiting.pop(waiter, None)
            if timer:
                timer.cancel()


async def uninterrupted(work: Awaitable[_T]) -> _T:
    """A cancellation takes effect only once `work` has ended, as a thread's must."""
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


def in_daemon(work: Callable[[], object]) -> "asyncio.Future[Any]":
    """Like `to_thread`, for what may hang: it takes no worker, and does not delay the exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


def _settle(waiter: "asyncio.Future[bool]", value: bool) -> None:
    if not waiter.done():
        waiter.set_result(value)
