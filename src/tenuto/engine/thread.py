"""The thread that runs an engine, and the lifetime of the native memory under it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tenuto.core.errors import EngineError
from tenuto.engine.engine import CLOSED, Engine


class EngineThread:
    """Closes `owned` once the engine has stopped and no other thread is borrowing it."""

    def __init__(self, engine: Engine, owned: ExitStack) -> None:
        self._engine = engine
        self._owned = owned
        self._lock = threading.Lock()
        self._users = 1  # the engine
        self._thread = threading.Thread(target=self._run, name="tenuto-engine", daemon=True)
        self._thread.start()

    @contextmanager
    def borrow(self) -> Iterator[None]:
        self._engine.owner.check()
        with self._lock:
            if not self._users:
                raise EngineError(CLOSED)
            self._users += 1
        try:
            yield
        finally:
            self._give_back()

    def end(self) -> None:
        if not self._engine.owner.is_here:
            return
        self._engine.close()
        if threading.current_thread() is not self._thread:  # a finalizer can run on any thread
            self._thread.join()

    def _run(self) -> None:
        self._engine.run()
        self._give_back()

    def _give_back(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._owned.close()
