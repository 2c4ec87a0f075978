"""A runner in a process of its own, with its own threads and its own peak memory."""

import multiprocessing
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, Self

from tenuto.core.errors import EngineError

_runner: object = None  # in the child


class Process:
    """`process(name, *arguments)` calls a method of what `make()` returned in the child."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def __enter__(self) -> Self:
        self._run(_start, self._make)
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def __call__(self, method: str, *arguments: object) -> Any:
        return self._run(_call, method, *arguments)

    def _run(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenExecutor:
            raise EngineError(
                "A benchmark process died, probably for lack of memory. Try --no-stock."
            ) from None


def _start(make: Callable[[], object]) -> None:
    global _runner
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, even inside a step
    _runner = make()


def _call(method: str, *arguments: object) -> object:
    return getattr(_runner, method)(*arguments)
