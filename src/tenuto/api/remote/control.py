"""Controls a generation on a Tenuto server. One thread reads its events, and one sends commands."""

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

import httpx

from tenuto.api.remote.connection import Connection, hang_up
from tenuto.core.errors import TenutoError
from tenuto.core.events import Event, Failed, GenerationState, Notice, Text
from tenuto.core.files import StrPath, atomic_write
from tenuto.engine.generation import END, Generation
from tenuto.engine.job import Pause
from tenuto.formats import wire


def listen(connection: Connection, events: Iterator[Event], generation: Generation) -> None:
    """Whatever becomes of the stream, the generation gets a final event."""
    try:
        with connection.failures():
            for event in events:
                generation.emit(event)
    except TenutoError as error:
        generation.emit(Failed(error))
    finally:
        generation.emit(Failed(connection.lost("its answer broke off")))


class RemoteControl:
    """The server has one kind of pause. It is paused for as long as `_pauses` has any reason."""

    def __init__(self, connection: Connection, response: httpx.Response) -> None:
        self.id: str | None = response.headers["x-generation-id"]
        self.generation = Generation()
        self._connection, self._response = connection, response
        self._path = f"/api/generations/{self.id}"
        self._pauses: frozenset[Pause] = frozenset()  # only commands change these two
        self._on_disk = False
        self._begun = False
        # A finalizer may post in the middle of anything: both of these allow that.
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._posting = threading.RLock()
        self._listening = True
        for work in (self._listen, self._send_commands):
            threading.Thread(target=work, name="tenuto-reply", daemon=True).start()

    @property
    def state(self) -> GenerationState:
        waiting: GenerationState = "running" if self._begun else "queued"
        return self.generation.final_state or ("paused" if self._pauses else waiting)

    def pause(self, reason: Pause) -> "Future[None]":
        return self._post(partial(self._pause, reason))

    def release(self) -> None:
        """Returns no path, since the file is on the server."""
        self._post(self._release).result()

    def lift(self, *reasons: Pause) -> "Future[None]":
        return self._post(partial(self._lift, frozenset(reasons)), fatal=True)

    def write_phrase(self, read: int, ends: Callable[[str], object]) -> None:
        unread = [event.text for event in self.generation.since(read) if isinstance(event, Text)]
        if Pause.PHRASE in self._pauses and not ends("".join(unread)):
            self.lift(Pause.PHRASE)

    def resume(self) -> None:
        self._post(partial(self._lift, frozenset(Pause))).result()

    def save(self, path: StrPath) -> None:
        data = self._connection.read("GET", f"{self._path}/saved")
        with atomic_write(path, private=True) as file:
            file.write(data)

    def cancel(self) -> None:
        self._post(self._cancel, fatal=True)

    def abandon(self) -> None:
        self._post(self._abandon, fatal=True)

    def close(self) -> "Future[None]":
        """Cancels it, unless it was paused to disk."""
        return self._post(lambda: None if self._on_disk else self._cancel(), fatal=True)

    def _pause(self, reason: Pause) -> None:
        if not self._pauses:
            self._catch_up(self._connection.call("POST", f"{self._path}/pause"))
        self._pauses |= {reason}

    def _catch_up(self, status: dict[str, Any]) -> None:
        """Waits for the text that was sent before the pause, so that none arrives after it."""
        if status["state"] in ("done", "cancelled", "failed"):
            self.generation.wait(END)
        read, tokens = 0, status["tokens"]
        while tokens > 0 and not self.generation.finished:
            event, read = self.generation.wait(read), read + 1
            tokens -= len(event.tokens) if isinstance(event, Text) else 0

    def _release(self) -> None:
        self._connection.call("POST", f"{self._path}/pause", {"release": "memory"})
        self._on_disk = True

    def _lift(self, reasons: frozenset[Pause]) -> None:
        if self._pauses and self._pauses <= reasons:
            self._connection.call("POST", f"{self._path}/resume")
            self._on_disk = False
        self._pauses -= reasons

    def _cancel(self) -> None:
        self._connection.call("DELETE", self._path)

    def _abandon(self) -> None:
        if self._on_disk:
            hang_up(self._response)
        else:
            self._cancel()

    def _post(self, command: Callable[[], None], *, fatal: bool = False) -> "Future[None]":
        """`fatal`: nobody waits for it, so its failure becomes the generation's."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        if not self._connection.owner.is_here:  # a fork must not command its parent's reply
            if not fatal:
                self._connection.owner.check()
            done.set_result(None)
            return done

        def obey() -> None:
            try:
                if not self.generation.finished:
                    with self._connection.failures():
                        command()
            except TenutoError as error:
                if not (fatal or self.generation.finished):
                    return done.set_exception(error)
                self.generation.emit(Failed(error))
                hang_up(self._response)
            return done.set_result(None)

        with self._posting:
            if self._listening:
                self._commands.put(obey)
            else:
                done.set_result(None)
        return done

    def _send_commands(self) -> None:
        for command in iter(self._commands.get, None):
            command()

    def _listen(self) -> None:
        listen(self._connection, self._events(), self.generation)
        with self._posting:
            self._listening = False
            self._commands.put(None)

    def _events(self) -> Iterator[Event]:
        for line in self._connection.lines(self._response):
            event = wire.decode(json.loads(line))
            self._begun |= not isinstance(event, Notice)
            yield event
