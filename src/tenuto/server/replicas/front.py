"""Passes each request that needs a model on to a replica, and its reply back."""

import asyncio
import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tenuto.core.errors import LimitError, TenutoError
from tenuto.server.apis import error_response
from tenuto.server.bodies import lenient
from tenuto.server.config import Config
from tenuto.server.durations import parse_duration
from tenuto.server.errors import FAILURE, HttpError, reason_of
from tenuto.server.replicas import merging
from tenuto.server.replicas.fleet import Fleet
from tenuto.server.replicas.messages import News, Relayed
from tenuto.server.replicas.places import Places, conversation_keys
from tenuto.server.replicas.replica import LOST
from tenuto.server.requests.delivery import SEND_SECONDS
from tenuto.server.service import Service
from tenuto.server.waiting import while_connected

# Those that need only the store, or nothing.
_OWN = re.compile(
    r"/|/openapi\.json|/api/(version|tags|show|pull|create|copy|delete)"
    r"|/(ui|api/page|api/blobs|v1/models)(/.*)?"
)
_NAMED = re.compile(r"/api/generations/([^/]+).*|/v1/responses/(resp_[^/]+)")
_MOST_MOVES = 20


class Front(Service):
    """A service whose models are all in its replicas."""

    def __init__(self, config: Config, fleet: Fleet) -> None:
        super().__init__(replace(config, preload=()))
        self._fleet, self._places = fleet, Places(fleet)

    def around(self, routes: ASGIApp) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if _OWN.fullmatch(scope["path"]):
                return await routes(scope, receive, send)
            try:
                call = Relayed.of(scope, await Request(scope, receive).body())
                await while_connected(receive, self._answer(call, scope, receive, send))
            except HTTPException as error:
                await error_response(scope, HttpError(error.status_code, error.detail))(
                    scope, receive, send
                )
            except TenutoError as error:
                await error_response(scope, error)(scope, receive, send)
            except ClientDisconnect:
                pass
            return None

        return app

    async def paused_models(self) -> list[str]:
        scope = {"type": "http", "method": "GET", "path": "/api/generations", "query_string": b""}
        bodies = await self._from_all(Relayed(scope | {"headers": []}, b"", "-"))
        listed = json.loads(bytes(merging.generations(bodies).body))["generations"]
        return [one["model"] for one in listed if one["state"] == "paused"]

    async def drain(self, hurry: Callable[[], bool]) -> None:
        self.requests.stopping, patience = True, self.config.grace_seconds + 60
        stopping = asyncio.create_task(self._fleet.ask_all("stop", hurry=False, seconds=patience))
        while not (stopping.done() or hurry()):
            await asyncio.wait([stopping], timeout=0.05)
        last = await self._fleet.ask_all("stop", hurry=True, seconds=60)
        for news in (*(stopping.result() if stopping.done() else ()), *last):
            _heard(news)

    async def _answer(self, call: Relayed, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["method"], scope["path"]
        if merge := merging.MERGED.get(route):
            scope["route"], bodies = SimpleNamespace(path=scope["path"]), await self._from_all(call)
            if merge is merging.metrics:
                bodies["front"] = generate_latest(self.metrics.registry)
            return await merge(bodies)(scope, receive, send)
        fields, earlier, own = await asyncio.to_thread(_read, call.body)
        if route == ("DELETE", "/api/prompt-cache") or _unloads(scope["path"], fields):
            await self._from_all(call)  # and one of them once more, for its reply
        replica = await self._replica_for(scope["path"], fields) or self._places.of_conversation(
            earlier
        )
        return await _Exchange(self._fleet, self._places, own, scope, send).run(call, replica)

    async def _replica_for(self, path: str, fields: dict[str, Any]) -> str | None:
        named = _NAMED.fullmatch(path)
        if isinstance(
            name := (named[1] or named[2]) if named else fields.get("previous_response_id"), str
        ):
            return await self._places.of_generation(name)
        if isinstance(chosen := fields.get("generation_id"), str):
            return (await self._places.holder(chosen))[0]  # which refuses it, if it is still in use
        return None

    async def _from_all(self, call: Relayed) -> merging.Bodies:
        bodies = {}
        for reply in await self._fleet.ask_all("whole", call):
            messages = [message for news in reply for message in _heard(news).messages]
            if messages and (messages[0]["status"] == 200 or call.scope["path"] == "/health"):
                bodies[reply[0].replica] = b"".join(one.get("body", b"") for one in messages)
        return bodies


class _Exchange:
    """One client's reply, which several replicas may write in turn."""

    def __init__(
        self, fleet: Fleet, places: Places, keys: list[bytes], scope: Scope, send: Send
    ) -> None:
        self._fleet, self._places, self._keys = fleet, places, keys
        self._scope, self._send = scope, send
        self._has_begun, self._last_words = False, b""

    async def run(self, call: Relayed, replica: str | None) -> None:
        with suppress(ConnectionError):
            for _ in range(_MOST_MOVES):
                last = await self._relay(call, replica)
                if not (last.moved or last.is_leaving):
                    self._scope["route"] = SimpleNamespace(path=last.route or "other")
                    self._scope.update({FAILURE: last.failure} if last.failure else {})
                    return
                await asyncio.sleep(0 if last.moved else 0.1)
                call = replace(call, place=last.moved or call.place)
                place = call.place
                replica = await self._places.of_generation(place.generation_id) if place else None
        if not self._has_begun:
            raise LimitError(str(LOST))
        self._scope[FAILURE] = reason_of(LOST)
        await self._send({"type": "http.response.body", "body": self._last_words})

    async def _relay(self, call: Relayed, replica: str | None) -> News:
        """Returns the last news. Raises ConnectionError if the rest of the reply is lost."""
        stream = self._fleet.call("stream", call, replica)
        try:
            while True:
                try:
                    news = _heard(await anext(stream))
                except Exception as error:  # Ray has many kinds
                    raise ConnectionError from error
                self._last_words = news.last_words or self._last_words
                async with asyncio.timeout(SEND_SECONDS):
                    for message in news.messages:
                        await self._pass_on(message, news.replica)
                if news.is_last:
                    stream = None
                    return news
        finally:
            if stream:
                stream.cancel()

    async def _pass_on(self, message: Message, replica: str) -> None:
        if message["type"] == "http.response.start":
            if generation_id := dict(message["headers"]).get(b"x-generation-id"):
                for key in (generation_id.decode(), *self._keys):
                    self._places.remember(key, replica)
            if self._has_begun and message["status"] != 200:
                raise ConnectionError
            if self._has_begun:
                return
            self._has_begun, message["headers"] = True, list(message["headers"])
        await self._send(message)


def _heard(news: News) -> News:
    for record in news.records:
        logging.getLogger(record.name).handle(record)
    return news


def _read(body: bytes) -> tuple[dict[str, Any], list[bytes], list[bytes]]:
    """Its fields and its conversation's keys. What is wrong with it is for the replica to say."""
    with suppress(ValueError, RecursionError, AttributeError):
        fields = lenient(json.loads(body))
        fields = lenient(fields.get("options") or {}) | fields
        return fields, *conversation_keys(fields)
    return {}, [], []


def _unloads(path: str, fields: dict[str, Any]) -> bool:
    has_text = any(map(fields.get, ("messages", "prompt", "suffix", "images", "input")))
    with suppress(TenutoError, ValueError):
        is_ollamas = path in ("/api/chat", "/api/generate", "/api/embed", "/api/embeddings")
        return is_ollamas and not has_text and parse_duration(fields.get("keep_alive", 1)) == 0
    return False
