"""Chats with a model on an Ollama or OpenAI server. Such an answer can be read and cancelled."""

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, NoReturn, Unpack

from tenuto.api.remote import ServerError
from tenuto.api.remote.connection import Connection, hang_up
from tenuto.api.remote.control import listen
from tenuto.api.remote.model import checked
from tenuto.api.remote.peers import Ollama, OpenAI
from tenuto.api.reply import Reply, showing
from tenuto.core.errors import SettingsError
from tenuto.core.events import Done, Event, FinishReason, GenerationState, Result, Text, Timings
from tenuto.core.files import StrPath
from tenuto.core.messages import Messages, parse_messages
from tenuto.core.settings import Settings, SettingsChanges
from tenuto.engine.generation import Generation
from tenuto.engine.job import Pause

_SILENCE_SECONDS = 600  # these servers say nothing while they read a prompt
_WITHOUT_EFFECT: dict[str, list[object]] = {
    "draft": ["auto", "off"],
    "cascade": [False],
    "specialists": [[]],
}


@dataclass(frozen=True)
class ThirdPartyModel:
    connection: Connection
    peer: Ollama | OpenAI
    name: str
    context: int | None = None

    system = None
    defaults = Settings()

    @property
    def url(self) -> str:
        return self.connection.url

    def chat(
        self,
        messages: Messages,
        *,
        system: str | None = None,
        think: bool | str | None = None,
        **changes: Unpack[SettingsChanges],
    ) -> Reply:
        """Settings that are not given are left to the server."""
        opening = [{"role": "system", "content": system}] if system else []
        conversation = opening + list(
            map(self.peer.message, parse_messages(messages, opens_files=True))
        )
        body = {"model": self.name, "messages": conversation, "stream": True}
        body |= self.peer.fields(_without_team(checked(changes)), think)
        return Reply(_ThirdPartyControl(self, body, changes.get("seed")), partial(showing, False))


class _ThirdPartyControl:
    """A `ReplyControl` that can only cancel. It adds the answer up, for its `Result`."""

    id: str | None = None

    def __init__(self, model: ThirdPartyModel, body: object, seed: int | None) -> None:
        self.generation = Generation()
        self._seed = -1 if seed is None else seed
        self._reported: dict[str, Any] = {}  # the fields of `Timings` that the server has given
        self._began = self._first = self._last = monotonic()
        self._response = model.connection.open("POST", model.peer.path, body, _SILENCE_SECONDS)
        arguments = model.connection, self._events(model), self.generation
        threading.Thread(target=listen, args=arguments, name="tenuto-reply", daemon=True).start()

    @property
    def state(self) -> GenerationState:
        return self.generation.final_state or "running"

    def cancel(self) -> None:
        self.generation.emit(self._done("cancelled"))
        self.abandon()

    def abandon(self) -> None:
        if self.generation.final_state != "done":
            hang_up(self._response)

    def pause(self, reason: Pause) -> "Future[None]":
        _only_tenuto("pause")

    def release(self) -> None:
        _only_tenuto("pause")

    def save(self, path: StrPath) -> None:
        _only_tenuto("save")

    def lift(self, *reasons: Pause) -> None:
        """It is never paused."""

    def write_phrase(self, read: int, ends: Callable[[str], object]) -> None:
        """It is never paused."""

    def resume(self) -> None:
        """It is never paused."""

    def _events(self, model: ThirdPartyModel) -> Iterator[Event]:
        finish_reason, begun = None, False
        for line in model.connection.lines(self._response):
            if not (data := line.removeprefix(b"data:").lstrip()).startswith(b"{"):
                continue
            match record := json.loads(data):
                case {"error": str(message) | {"message": str(message)}}:
                    raise ServerError(message)
            text, reason, timings = model.peer.read(record)
            self._reported |= {name: value for name, value in timings.items() if value is not None}
            finish_reason = reason or finish_reason
            if text.text or text.thinking:
                self._last = monotonic()
                if not begun:
                    self._first, begun = self._last, True
                yield text
        if finish_reason:
            yield self._done(finish_reason)

    def _done(self, reason: FinishReason) -> Done:
        """What the server does not count or time is done here, by the chunk."""
        texts = [event for event in self.generation.since(0) if isinstance(event, Text)]
        text, thinking = "".join(t.text for t in texts), "".join(t.thinking for t in texts)
        reported = self._reported
        cached, read = reported.get("cache_n", 0), reported.get("prompt_n", 0)
        written = reported.get("predicted_n", len(texts))
        reading_ms = reported.get("prompt_ms", (self._first - self._began) * 1000)
        writing_ms = reported.get("predicted_ms", (self._last - self._first) * 1000)
        timed = written if "predicted_ms" in reported else written - 1
        timings = Timings(
            cached, read, reading_ms, 1000 * read / reading_ms if reading_ms else 0,
            written, writing_ms, 1000 * timed / writing_ms if writing_ms else 0,
        )  # fmt: skip
        return Done(Result(text, (), reason, False, self._seed, timings, thinking=thinking))


def _without_team(settings: dict[str, Any]) -> dict[str, Any]:
    """Refuses what would need a Tenuto server, since another would ignore it without a word."""
    if settings.pop("preview", False):
        raise SettingsError(
            "Only a Tenuto server sends a preview. For any other, a small model here can write "
            "one: see tenuto.preview."
        )
    for name, harmless in _WITHOUT_EFFECT.items():
        if settings.pop(name, harmless[0]) not in harmless:
            raise SettingsError(f"Only a Tenuto server takes {name}. Leave it out.")
    return settings


def _only_tenuto(verb: str) -> NoReturn:
    raise SettingsError(f"Only a Tenuto server can {verb} an answer.")
