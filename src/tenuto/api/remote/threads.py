"""Calls that may never return, such as those to a server or an engine that hangs."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def in_background(function: Callable[[], _T]) -> Future[_T]:
    """Calls it in a thread of its own. Unlike an executor's, that does not delay the exit."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name="tenuto-background", daemon=True).start()
    return future
