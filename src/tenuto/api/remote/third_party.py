"""Chats with a model on an Ollama or OpenAI server. Such an answer can be read and cancelled."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, NoReturn, Unpack

import httpx

from tenuto.api.remote import ServerError
from tenuto.api.remote.connection import Connection, hang_up
from tenuto.api.remote.control import listen
from tenuto.api.remote.model import checked
from tenuto.api.remote.peers import Peer, Piece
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
    peer: Peer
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
        conversation = opening + [message.as_dict() for message in parse_messages(messages)]
        body = {"model": self.name, "messages": conversation, "stream": True}
        body |= self.peer.fields(_without_team(checked(changes)), think)
        tally = _Tally(changes.get("seed"))
        response = self.connection.open("POST", self.peer.path, body, _SILENCE_SECONDS)
        return Reply(_Stream(self, response, tally), partial(showing, False))


class _Tally:
    """Adds up an answer. What the server does not count or time is done here, by the chunk."""

    def __init__(self, seed: int | None) -> None:
        self.finish_reason: FinishReason | None = None
        self._seed = -1 if seed is None else seed
        self._texts: list[Text] = []
        self._told: dict[str, Any] = {}
        self._began = self._first = self._last = monotonic()

    def add(self, piece: Piece) -> Iterator[Text]:
        self._told |= {name: value for name, value in piece.timings.items() if value is not None}
        self.finish_reason = piece.finish_reason or self.finish_reason
        if piece.text or piece.thinking:
            self._last = monotonic()
            self._first = self._first if self._texts else self._last
            self._texts.append(text := Text(piece.text, (), thinking=piece.thinking))
            yield text

    def done(self, reason: FinishReason) -> Done:
        texts = self._texts.copy()
        text, thinking = "".join(t.text for t in texts), "".join(t.thinking for t in texts)
        timings = self._timings(self._told)
        return Done(Result(text, (), reason, False, self._seed, timings, thinking=thinking))

    def _timings(self, told: Mapping[str, Any]) -> Timings:
        cached, read = told.get("cache_n", 0), told.get("prompt_n", 0)
        written = told.get("predicted_n", len(self._texts))
        reading_ms = told.get("prompt_ms", (self._first - self._began) * 1000)
        writing_ms = told.get("predicted_ms", (self._last - self._first) * 1000)
        timed = written if "predicted_ms" in told else written - 1
        return Timings(
            cached, read, reading_ms, 1000 * read / reading_ms if reading_ms else 0,
            written, writing_ms, 1000 * timed / writing_ms if writing_ms else 0,
        )  # fmt: skip


class _Stream:
    id: str | None = None

    def __init__(self, model: ThirdPartyModel, response: httpx.Response, tally: _Tally) -> None:
        self.generation = Generation()
        self._response, self._tally = response, tally
        arguments = model.connection, self._events(model), self.generation
        threading.Thread(target=listen, args=arguments, name="tenuto-reply", daemon=True).start()

    @property
    def state(self) -> GenerationState:
        return self.generation.final_state or "running"

    def cancel(self) -> None:
        self.generation.emit(self._tally.done("cancelled"))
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
        for line in model.connection.lines(self._response):
            if not (data := line.removeprefix(b"data:").lstrip()).startswith(b"{"):
                continue
            match record := json.loads(data):
                case {"error": str(message) | {"message": str(message)}}:
                    raise ServerError(message)
            yield from self._tally.add(model.peer.read(record))
        if self._tally.finish_reason:
            yield self._tally.done(self._tally.finish_reason)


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
