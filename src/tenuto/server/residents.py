"""The models in memory: loaded on demand, under one budget, and unloaded when idle.

All of this runs on the event loop. One model is loaded at a time, while the others go on answering.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import Self

from tenuto.backend.unsupported import check_is_model
from tenuto.core.checks import INT32_MAX
from tenuto.core.errors import (
    EngineError,
    MemoryLimitError,
    ModelFileError,
    TenutoError,
    UnsupportedModelError,
)
from tenuto.core.events import Notice, Progress, ignore
from tenuto.formats.header import Header, read_header
from tenuto.hosting.embedder import Embedder, embeds, memory_needed
from tenuto.hosting.host import Host
from tenuto.hosting.loading import load_host
from tenuto.hosting.partners import Partners
from tenuto.hosting.performance.this_machine import read_this_machine
from tenuto.hosting.prepared import prepare
from tenuto.memory.profile import budget_bytes
from tenuto.memory.sizes import weights_fit
from tenuto.server import shares
from tenuto.server.config import Config
from tenuto.server.errors import log
from tenuto.server.room import Holding, next_cut
from tenuto.server.waiting import Signal, in_daemon, uninterrupted
from tenuto.store.entry import FileKey, ModelEntry, StoredModel

_UNLOAD_SECONDS = 30
_SLOW_DISK = 50e6  # bytes a second


@dataclass(eq=False)
class Resident:
    key: FileKey
    entry: ModelEntry  # the latest that was asked for
    header: Header
    model: Host | Embedder
    context: int  # for a request that names none
    keep_alive: float
    latest_context: int = 0
    leases: set["Lease"] = field(default_factory=set)
    idle_since: float = field(default_factory=monotonic)
    leaving: bool = False  # it takes no new requests
    timer: asyncio.TimerHandle | None = None

    @property
    def memory_bytes(self) -> int:
        return self.model.memory_bytes

    @property
    def holding(self) -> Holding:
        model, busy = self.model, any(not lease.give_up for lease in self.leases)
        if isinstance(model, Host) and not (self.leaving or model.is_dead):
            return Holding(model.memory_bytes, model.plan.least_bytes, busy)
        return Holding(model.memory_bytes, model.memory_bytes, busy)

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

    @property
    def is_dead(self) -> bool:
        return self.model.is_dead

    def context_for(self, wanted: int | None) -> int:
        return shares.allowed(self.header, wanted, self.context)

    def serves(self, wanted: int | None, partners: Partners) -> bool:
        model = self.model
        if self.leaving or model.is_dead:
            return False
        return isinstance(model, Embedder) or (
            model.holds(self.context_for(wanted)) and model.has(partners)
        )


class Lease:
    """Keeps a model in memory until the end of its `with` block."""

    def __init__(self, resident: Resident, changed: Callable[[], None]) -> None:
        self.resident = resident
        self.give_up: Callable[[], Awaitable[None]] | None = None
        self._changed = changed
        resident.leases.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resident.leases.discard(self)
        self.resident.idle_since = monotonic()
        self._changed()

    def offer(self, give_up: Callable[[], Awaitable[None]] | None) -> None:
        """Says how its holder, who is paused, can be made to do without. None takes that back."""
        self.give_up = give_up
        self._changed()


class Residents:
    def __init__(self, config: Config) -> None:
        self.budget_bytes = budget_bytes(read_this_machine(), config.options)
        self.all: list[Resident] = []
        self._config = config
        self._limits = replace(config.limits, max_paused=INT32_MAX)  # the server counts those
        self._loading: FileKey | None = None
        self._changed = Signal()
        self._unloading: dict[Resident, asyncio.Task[None]] = {}

    async def lease(
        self,
        entry: ModelEntry,
        keep_alive: float | None = None,
        context: int | None = None,
        partners: Partners | None = None,
    ) -> Lease:
        """Waits for the model to be loaded, and if need be, for others to make room."""
        key, context, partners = (
            StoredModel.of(entry).key,
            context or entry.context,
            partners or Partners(),
        )
        try:
            while not ((resident := self._find(key)) and resident.serves(context, partners)):
                if self._loading:
                    await self._changed.wait()
                    continue
                self._loading = key
                try:
                    await self._load(key, entry, context, partners)
                finally:
                    self._loading = None
            resident.entry, resident.latest_context = entry, resident.context_for(context)
            resident.keep_alive = resident.keep_alive if keep_alive is None else keep_alive
            return Lease(resident, self._settle)
        except (EngineError, MemoryLimitError, ModelFileError, UnsupportedModelError) as error:
            log.error("%r", str(error))
            raise type(error)(str(error).replace(str(entry.path), entry.name)) from error
        finally:
            self._settle()

    async def stop(self, entry: ModelEntry, *, swapping_out: bool = True) -> None:
        """Unloads a model now if nothing is running on it, and otherwise as soon as that is so.

        Without `swapping_out`, a paused generation keeps it as a running one does.
        """
        if resident := self._find(StoredModel.of(entry).key):
            resident.keep_alive = 0
            if resident.leaving:  # whoever marked it may be handing its weights on
                return
            if swapping_out and all(lease.give_up for lease in resident.leases):
                await self._swap_out_paused(resident)
            if not (resident.leases or resident.leaving):
                await asyncio.shield(self._unload(resident))

    async def close(self) -> None:
        await asyncio.gather(*map(self._unload, self.all.copy()))

    def _find(self, key: FileKey) -> Resident | None:
        return next((resident for resident in self.all if resident.key == key), None)

    def _settle(self) -> None:
        """Sets each idle model's timer, and wakes those who wait for a change."""
        for resident in self.all:
            if resident.timer:
                resident.timer.cancel()
            wanted = resident.leases or resident.key == self._loading
            if not (wanted or resident.leaving or resident.keep_alive == math.inf):
                loop = asyncio.get_running_loop()
                resident.timer = loop.call_later(resident.seconds_left, self._unload, resident)
        self._changed.send()

    async def _load(
        self, key: FileKey, entry: ModelEntry, context: int | None, partners: Partners
    ) -> None:
        header = await asyncio.to_thread(read_header, entry.path)
        check_is_model(header, entry.name)
        if (former := self._find(key)) and (former.is_dead or former in self._unloading):
            await self._evict(former)
        elif embeds(header):
            needed_bytes = memory_needed(entry, header)
            await self._make_room(None, lambda room: room >= needed_bytes)
            embedder = partial(Embedder, entry, self._config.options.threads, _log_notice)
            await uninterrupted(self._admit(key, entry, header, embedder, None))
        else:
            try:
                await self._load_host(key, entry, header, context, partners, former)
            finally:
                if former:
                    former.leaving = former in self._unloading

    async def _load_host(
        self,
        key: FileKey,
        entry: ModelEntry,
        header: Header,
        context: int | None,
        partners: Partners,
        former: Resident | None,
    ) -> None:
        """A host that lacks the context or a partner is replaced, and hands its weights on."""
        options = replace(self._config.options, memory_limit=self.budget_bytes)
        old = former.model if former else None
        assert not isinstance(old, Embedder)
        if former:
            former.leaving = True
            self._settle()
        await self._free(former, partial(weights_fit, header))  # for its trial run
        load = await asyncio.to_thread(prepare, entry, options, self._limits, ignore, old)
        claim = await asyncio.to_thread(shares.claim, load, context, partners)
        room_bytes = await self._make_room(former, claim.fits)
        if former:
            await self._vacate(former)
        options = claim.options(room_bytes, sharing=self._config.max_models > 1)
        host = partial(load_host, entry, options, self._limits, claim.partners, _log_notice, old)
        await uninterrupted(self._admit(key, entry, header, host, claim.usual_context))

    async def _admit(
        self,
        key: FileKey,
        entry: ModelEntry,
        header: Header,
        load: Callable[[], Host | Embedder],
        context: int | None,
    ) -> None:
        began, former = monotonic(), self._find(key)
        try:
            model = await asyncio.to_thread(load)
        finally:
            if former and former in self.all:
                self._unload(former)
                self.all.remove(former)
        if isinstance(model, Embedder):
            context = model.context
        resident = Resident(key, entry, header, model, context or 0, self._config.keep_alive)
        if former:
            resident.keep_alive, resident.idle_since = former.keep_alive, former.idle_since
            resident.latest_context = former.latest_context
        self.all.append(resident)
        log.info(
            "%s %s in %.1f s", "Resized" if former else "Loaded", entry.name, monotonic() - began
        )

    async def _make_room(self, own: Resident | None, fits: Callable[[int], bool]) -> int:
        """A place among the most models that may be loaded, and memory as `_free` finds it."""
        while len(others := self._others(own)) >= self._config.max_models:
            await self._evict(others[0])
        return await self._free(own, fits)

    async def _free(self, own: Resident | None, fits: Callable[[int], bool]) -> int:
        """Shrinks or unloads others until `fits` says so of the bytes that are left."""
        while True:
            holdings = {other: other.holding for other in self._others(own)}
            if not (cut := next_cut(holdings, self.budget_bytes, fits)):
                return self.budget_bytes - sum(other.memory_bytes for other in holdings)
            if cut.kept_bytes:
                await self._shrink(cut.model, cut.kept_bytes)
            else:
                await self._evict(cut.model)

    def _others(self, own: Resident | None) -> list[Resident]:
        """In the order in which they should go."""
        return sorted((other for other in self.all if other is not own), key=self._reluctance)

    async def _shrink(self, resident: Resident, limit_bytes: int) -> None:
        """Its weights get a smaller pool. If that fails, it is unloaded."""
        old, entry = resident.model, resident.entry
        assert isinstance(old, Host)
        context, partners = old.plan.context, old.partners.current()
        options = replace(self._config.options, context=context, memory_limit=limit_bytes)
        host = partial(load_host, entry, options, self._limits, partners, _log_notice, old)
        try:
            resident.leaving = True
            self._settle()
            await self._vacate(resident)
            with suppress(TenutoError):
                admit = self._admit(resident.key, entry, resident.header, host, resident.context)
                await uninterrupted(admit)
        finally:
            resident.leaving = resident in self._unloading
        if (shrunk := self._find(resident.key)) and shrunk.memory_bytes > limit_bytes:
            await self._evict(shrunk)

    async def _evict(self, resident: Resident) -> None:
        try:
            await self._vacate(resident)
            await asyncio.shield(self._unload(resident))
        finally:
            resident.leaving = resident in self._unloading

    def _reluctance(self, resident: Resident) -> tuple[object, ...]:
        running = sum(not lease.give_up for lease in resident.leases)
        return resident not in self._unloading, running, len(resident.leases), resident.idle_since

    async def _vacate(self, resident: Resident) -> None:
        """Lets its running generations end, and moves its paused ones to disk."""
        resident.leaving = True
        while resident.leases:
            if any(lease.give_up for lease in resident.leases):
                await self._swap_out_paused(resident)
            else:
                await self._changed.wait()

    async def _swap_out_paused(self, resident: Resident) -> None:
        for lease in resident.leases.copy():
            if lease.give_up and lease in resident.leases:
                await lease.give_up()

    def _unload(self, resident: Resident) -> "asyncio.Task[None]":
        if resident not in self._unloading:
            resident.leaving = True
            self._unloading[resident] = asyncio.create_task(self._close(resident))
        return self._unloading[resident]

    async def _close(self, resident: Resident) -> None:
        """An engine that hangs is left behind, so that nobody else hangs with it."""
        try:
            await asyncio.wait_for(in_daemon(resident.model.close), _UNLOAD_SECONDS)
        except TimeoutError:
            log.error("%s hangs, and its memory is lost. Restart the server.", resident.entry.name)
        finally:
            if resident in self.all:
                self.all.remove(resident)
                log.info("Unloaded %s", resident.entry.name)
            if resident.timer:
                resident.timer.cancel()
            del self._unloading[resident]
            self._settle()


def _log_notice(event: Progress | Notice) -> None:
    if isinstance(event, Notice):
        log.warning("%s", event.text)
