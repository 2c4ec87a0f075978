"""A loaded model, and the leases through which requests use it and keep it in memory."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from itertools import takewhile
from time import monotonic
from typing import TypeAlias, TypeVar

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import TenutoError, UnsupportedModelError
from tenuto.core.events import ignore
from tenuto.formats.header import Header
from tenuto.hosting.embedder import kind_of
from tenuto.hosting.encoder import TextEncoder
from tenuto.hosting.host import Host
from tenuto.hosting.partners import Find, Partners
from tenuto.server import shares
from tenuto.server.errors import log, reason_of, request_id
from tenuto.store.entry import FileKey, ModelEntry
from tenuto.text.choice import choose_template

Begin: TypeAlias = Callable[[LoadedModel, int], Reply]  # starts one of the choices; it may block

_SLOW_DISK = 50e6  # bytes a second
# Prompts are rendered in threads of their own, so that a pause never waits behind them.
# There are enough that a short prompt does not wait behind a few long ones.
_PROMPT_THREADS = ThreadPoolExecutor(32, "tenuto-prompt")
_T = TypeVar("_T")


@dataclass(eq=False)
class Resident:
    """A model that the server has in memory."""

    key: FileKey
    entry: ModelEntry  # the latest that was asked for
    header: Header
    model: Host | TextEncoder
    context: int  # for a request that names none
    keep_alive: float
    latest_context: int = 0
    leases: set["Lease"] = field(default_factory=set)
    idle_since: float = field(default_factory=monotonic)
    leaving: bool = False  # it takes no new requests
    timer: asyncio.TimerHandle | None = None  # unloads it when `keep_alive` has run out
    unloading: asyncio.Task[None] | None = None

    @property
    def running(self) -> int:
        """How many of its leases belong to requests that are not paused."""
        return sum(not lease.give_up for lease in self.leases)

    @property
    def holding(self) -> shares.Holding:
        model, busy = self.model, self.running > 0
        if isinstance(model, Host) and not (self.leaving or model.is_dead):
            return shares.Holding(model.memory_bytes, model.plan.least_bytes, busy)
        return shares.Holding(model.memory_bytes, model.memory_bytes, busy)

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.leases else monotonic() - self.idle_since)

    @property
    def step_seconds(self) -> float:
        """For how long its current step has run."""
        began = self.model.engine.step_began if isinstance(self.model, Host) else None
        return 0 if began is None else monotonic() - began

    def hangs(self, stall_seconds: float) -> bool:
        """A step of a model that is larger than memory may read all of it from a slow disk."""
        paged = isinstance(self.model, Host) and self.model.plan.main.capacity.paged
        return self.step_seconds > stall_seconds + paged * self.header.size_bytes / _SLOW_DISK

    def context_for(self, wanted: int | None) -> int:
        return shares.allowed(self.header, wanted, self.context)

    def serves(self, wanted: int | None, partners: Partners) -> bool:
        model = self.model
        if self.leaving or model.is_dead:
            return False
        return isinstance(model, TextEncoder) or (
            model.holds(self.context_for(wanted)) and model.has(partners)
        )


class Lease(AbstractContextManager["Lease"]):
    """Keeps a model in memory until the end of its `with` block."""

    def __init__(
        self, resident: Resident, find: Find, offer_seconds: float, changed: Callable[[], None]
    ) -> None:
        self.resident, self.entry, self.context = resident, resident.entry, resident.latest_context
        self.give_up: Callable[[], Awaitable[None]] | None = None  # set while its holder is paused
        self._find, self._offer_seconds, self._changed = find, offer_seconds, changed
        self._request_id = request_id.get()
        self._timer: asyncio.Task[None] | None = None
        resident.leases.add(self)

    def __exit__(self, *_: object) -> None:
        self.resident.leases.discard(self)
        self.resident.idle_since = monotonic()
        self._changed()

    async def run(self, work: Callable[[LoadedModel], _T], *, held: bool = False) -> _T:
        """Calls `work` in a thread. With `held`, the generations that it starts begin paused."""
        entry, host = self.entry, self.resident.model
        if not isinstance(host, Host):
            raise UnsupportedModelError(
                f"{entry.name} is {kind_of(host.header)}, and writes no text. Choose a chat model."
            )

        def call() -> _T:
            with host.borrow():
                metadata = host.header.metadata
                template = choose_template(entry, metadata, host.vocabulary, ignore)
            model = LoadedModel(host, template, False, self._find, entry, self.context, held=held)
            return work(model)

        return await asyncio.wrap_future(_PROMPT_THREADS.submit(call))

    async def start(self, begin: Begin, choices: Iterable[int], *, held: bool) -> dict[int, Reply]:
        """Starts all of `choices` or none. If this is cancelled, no further prompt is rendered."""
        cancelled = threading.Event()

        def start_all(model: LoadedModel) -> dict[int, Reply]:
            replies = {}
            with ExitStack() as on_failure:
                for choice in takewhile(lambda _: not cancelled.is_set(), choices):
                    replies[choice] = begin(model, choice)
                    on_failure.callback(replies[choice].control.abandon)
                on_failure.pop_all()
            return replies

        try:
            return await self.run(start_all, held=held)
        finally:
            cancelled.set()

    def offer(self, give_up: Callable[[], Awaitable[None]]) -> None:
        """A paused request offers its model back. `give_up` moves the request to disk, and is
        called when the memory is needed, or else after `offer_seconds`."""
        if not self._timer:
            self.give_up, self._timer = give_up, asyncio.create_task(self._take_later(give_up))
            self._changed()

    def withdraw_offer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self.give_up = self._timer = None
            self._changed()

    async def _take_later(self, give_up: Callable[[], Awaitable[None]]) -> None:
        await asyncio.sleep(self._offer_seconds)
        try:
            await give_up()
        except TenutoError as error:
            log.warning("%s stays paused in memory: %s", self._request_id, reason_of(error))
