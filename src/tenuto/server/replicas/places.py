"""Which replica has a conversation in its cache, or a generation at work."""

import asyncio
import hashlib
import json
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic
from typing import Any

from tenuto.server.config import MAX_MESSAGES
from tenuto.server.replicas.fleet import Fleet
from tenuto.server.requests import paused

_REMEMBERED = 500_000
_START = 512  # characters or tokens, by which a prompt without messages is known
_HANDING_ON_SECONDS = 5


class Places:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._replicas = OrderedDict[str | bytes, str]()  # longest unused first

    def remember(self, key: str | bytes, replica: str) -> None:
        self._replicas[key] = replica
        self._replicas.move_to_end(key)
        if len(self._replicas) > _REMEMBERED:
            self._replicas.popitem(last=False)

    def of_conversation(self, earlier: list[bytes]) -> str | None:
        return next(filter(None, map(self._replicas.get, reversed(earlier))), None)

    async def of_generation(self, name: str) -> str | None:
        """One that lies on disk gets the same replica for every caller."""
        generation_id = name.removeprefix("resp_")
        if known := self._replicas.get(generation_id):
            with suppress(Exception):  # it has died
                async with asyncio.timeout(_HANDING_ON_SECONDS):
                    replica, is_there = await self._fleet.call("holds", name, known)
                if is_there:
                    return str(replica)
                known = None if (replica, is_there) == (known, False) else known
        holder, others = await self.holder(name)
        deadline = monotonic() + _HANDING_ON_SECONDS
        while known and not holder and monotonic() < deadline and name == generation_id:
            with suppress(Exception):  # the replica will word it
                if not await asyncio.to_thread(paused.read, name):
                    await asyncio.sleep(0.05)
                    continue
            break
        return holder or min(others, key=lambda one: _digest(b"", [name, one]), default=None)

    async def holder(self, name: str) -> tuple[str | None, list[str]]:
        """The replica that has it in memory, if any, and those that could take it."""
        answers = await self._fleet.ask_all("holds", name)
        holder = next((replica for replica, is_there in answers if is_there), None)
        return holder, [replica for replica, is_there in answers if is_there is not None]


def conversation_keys(fields: dict[str, Any]) -> tuple[list[bytes], list[bytes]]:
    """Those that earlier turns of this request would have left, and those that it leaves.

    A first turn looks for none that it leaves, or all who say "Hi" would share one replica.
    """
    owner = _digest(b"", [fields.get(name) for name in ("model", "cache_salt", "user", "metadata")])
    messages = fields.get("messages") or fields.get("input")
    if isinstance(messages, list):
        keys = [owner, *_growing(owner, messages[:MAX_MESSAGES])]
        return keys[:-1], keys[-2:] if fields.get("prepare") else keys[-1:]
    prompt = fields.get("context") or fields.get("prompt") or fields.get("input_prefix")
    is_long = isinstance(prompt, str | list) and len(prompt) >= _START
    keys = [_digest(owner, prompt[:_START])] if is_long and prompt else []
    return keys, keys


def _growing(key: bytes, messages: list[Any]) -> Iterator[bytes]:
    for message in messages:
        content = message.get("content", message) if isinstance(message, dict) else message
        if isinstance(content, list):  # an agent moves its marks for caching from part to part
            content = [part.get("text") if isinstance(part, dict) else part for part in content]
        yield (
            key := _digest(key, content[0] if content and isinstance(content, list) else content)
        )


def _digest(key: bytes, value: object) -> bytes:
    return hashlib.blake2b(key + json.dumps(value).encode(), digest_size=12).digest()
