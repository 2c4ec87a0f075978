"""A long native call, run a slice at a time. It waits on a thread of its own in between."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Sliced(Generic[_T]):
    """`work` is given a function to call often, with the share that it has done. Up to its first
    such call it runs beside its caller, and from then on only during `run`."""

    def __init__(
        self, work: Callable[[Callable[[float], None]], _T], on_wait: Callable[[], None]
    ) -> None:
        self.share = 0.0
        self._work, self._on_wait = work, on_wait
        self._changed = threading.Condition()
        self._deadline = 0.0
        self._is_ready = self._has_turn = self._is_cancelled = False
        self._outcome: list[_T] | BaseException = []
        self._thread = threading.Thread(target=self._main, name="tenuto-encoder", daemon=True)
        self._thread.start()

    def run(self, seconds: float) -> _T | None:
        """The result, if the work has ended. However short the time, it gets to its next call."""
        deadline = monotonic() + seconds
        with self._changed:
            if self._changed.wait_for(lambda: self._outcome or self._is_ready, seconds):
                self._deadline, self._has_turn = deadline, True
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._outcome or not self._has_turn)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome[0] if self._outcome else None

    def cancel(self) -> None:
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()
        self._thread.join()

    def _main(self) -> None:
        outcome: list[_T] | BaseException
        try:
            outcome = [self._work(self._pause)]
        except BaseException as error:
            outcome = error
        self._on_wait()
        with self._changed:
            self._outcome = outcome
            self._changed.notify_all()

    def _pause(self, share: float) -> None:
        with self._changed:
            self.share = min(share, 0.99)
            if monotonic() >= self._deadline:
                self._on_wait()
                self._is_ready, self._has_turn = True, False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_cancelled or self._has_turn)
            if self._is_cancelled:
                raise InterruptedError
