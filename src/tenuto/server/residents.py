"""The models in memory: loaded on demand, under one budget, and unloaded when idle.

All of this runs on the event loop. One model is loaded at a time, while the others go on answering.
"""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from tenuto.backend.unsupported import check_is_model, is_reranker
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
from tenuto.hosting.embedder import Embedder, kind_of
from tenuto.hosting.encoder import TextEncoder, memory_needed
from tenuto.hosting.host import Host
from tenuto.hosting.loading import load_host
from tenuto.hosting.partners import Partners
from tenuto.hosting.performance.this_machine import read_this_machine
from tenuto.hosting.prepared import prepare
from tenuto.hosting.reranker import Reranker
from tenuto.memory.profile import budget_bytes
from tenuto.memory.sizes import weights_fit
from tenuto.server import shares
from tenuto.server.catalog import find_entry, find_team
from tenuto.server.config import Config
from tenuto.server.errors import log
from tenuto.server.leases import Lease, Resident
from tenuto.server.waiting import Signal, in_daemon, uninterrupted
from tenuto.store import Store
from tenuto.store.entry import FileKey, ModelEntry, StoredModel

_UNLOAD_SECONDS = 30
_NEVER = 10**9  # seconds


class Residents:
    def __init__(self, config: Config, store: Store) -> None:
        self.budget_bytes = budget_bytes(read_this_machine(), config.options)
        self.all: list[Resident] = []
        self._config, self._store = config, store
        # The server counts paused requests, and tells an engine when one is to leave memory.
        self._limits = replace(config.limits, max_paused=INT32_MAX, pause_memory_seconds=_NEVER)
        self._loading: FileKey | None = None
        self._changed = Signal()

    async def lease_by_name(
        self, name: str, team: Mapping[str, Any], keep_alive: float | None, context: int | None
    ) -> Lease:
        """Leases a model with its partners. `team` has a request's settings that name others."""
        entry, partners = await asyncio.to_thread(find_team, self._store, name, team)
        return await self.lease(entry, keep_alive, context, partners)

    async def lease(
        self,
        entry: ModelEntry,
        keep_alive: float | None = None,
        context: int | None = None,
        partners: Partners | None = None,
    ) -> Lease:
        """Waits for the model to be loaded, and if need be, for others to make room."""
        key, context = StoredModel.of(entry).key, context or entry.context
        partners = partners or Partners()

        def find(name: str) -> StoredModel:
            return partners.named.get(name) or StoredModel.of(find_entry(self._store, name))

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
            return Lease(resident, find, self._config.limits.pause_memory_seconds, self._settle)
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
            if resident.leaving:  # a resize may be handing its weights to a new host
                return
            if swapping_out and not resident.running:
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
        if (former := self._find(key)) and (former.model.is_dead or former.unloading):
            await self._evict(former)
        elif kind_of(header):
            needed_bytes = memory_needed(entry, header)
            await self._make_room(None, lambda room: room >= needed_bytes)
            kind, options = Reranker if is_reranker(header) else Embedder, self._config.options
            encoder = partial(kind, entry, options.threads, _log_notice, options.kernels)
            await uninterrupted(self._admit(key, entry, header, encoder, None))
        else:
            with self._closed_to_requests(former) if former else nullcontext():
                await self._load_host(key, entry, header, context, partners, former)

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
        assert not isinstance(old, TextEncoder)
        await self._free(former, partial(weights_fit, header))  # for its trial run
        load = await asyncio.to_thread(prepare, entry, options, self._limits, ignore, old)
        pending = await asyncio.to_thread(shares.pending_load, load, context, partners)
        room_bytes = await self._make_room(former, pending.fits)
        if former:
            await self._vacate(former)
        options = pending.options(room_bytes, sharing=self._config.max_models > 1)
        host = partial(load_host, entry, options, self._limits, pending.partners, _log_notice, old)
        await uninterrupted(self._admit(key, entry, header, host, pending.usual_context))

    async def _admit(
        self,
        key: FileKey,
        entry: ModelEntry,
        header: Header,
        load: Callable[[], Host | TextEncoder],
        context: int | None,
    ) -> None:
        """Runs `load`, and lists the model in place of any earlier one of the same file."""
        began, former = monotonic(), self._find(key)
        try:
            model = await asyncio.to_thread(load)
        finally:
            if former and former in self.all:
                self._unload(former)
                self.all.remove(former)
        if isinstance(model, TextEncoder):
            context = model.context
        elif context:
            context = shares.default_context(model, context)
        resident = Resident(key, entry, header, model, context or 0, self._config.keep_alive)
        if former:
            resident.keep_alive, resident.idle_since = former.keep_alive, former.idle_since
            resident.latest_context = former.latest_context
        self.all.append(resident)
        log.info(
            "%s %s in %.1f s", "Resized" if former else "Loaded", entry.name, monotonic() - began
        )

    async def _make_room(self, own: Resident | None, fits: Callable[[int], bool]) -> int:
        """Unloads others until `max_models` allows one more, and then frees memory for it."""
        while len(others := self._others(own)) >= self._config.max_models:
            await self._evict(others[0])
        return await self._free(own, fits)

    async def _free(self, own: Resident | None, fits: Callable[[int], bool]) -> int:
        """Shrinks or unloads others until `fits` accepts the free bytes, and returns those."""
        while True:
            holdings = {other: other.holding for other in self._others(own)}
            if not (cut := shares.next_cut(holdings, self.budget_bytes, fits)):
                return self.budget_bytes - sum(other.model.memory_bytes for other in holdings)
            if cut.kept_bytes:
                await self._shrink(cut.model, cut.kept_bytes)
            else:
                await self._evict(cut.model)

    def _others(self, own: Resident | None) -> list[Resident]:
        """The other models, with the one that should be unloaded first at the front."""
        return sorted((other for other in self.all if other is not own), key=_eviction_order)

    async def _shrink(self, resident: Resident, limit_bytes: int) -> None:
        """Gives a model a smaller KV pool. If that fails, the model is unloaded."""
        old, entry = resident.model, resident.entry
        assert isinstance(old, Host)
        context, partners = old.plan.options.context, old.partners.current()
        options = replace(self._config.options, context=context, memory_limit=limit_bytes)
        host = partial(load_host, entry, options, self._limits, partners, _log_notice, old)
        with self._closed_to_requests(resident):
            await self._vacate(resident)
            with suppress(TenutoError):
                admit = self._admit(resident.key, entry, resident.header, host, resident.context)
                await uninterrupted(admit)
        if (shrunk := self._find(resident.key)) and shrunk.model.memory_bytes > limit_bytes:
            await self._evict(shrunk)

    async def _evict(self, resident: Resident) -> None:
        with self._closed_to_requests(resident):
            await self._vacate(resident)
            await asyncio.shield(self._unload(resident))

    @contextmanager
    def _closed_to_requests(self, resident: Resident) -> Iterator[None]:
        """The model takes requests again after the block, unless the block has unloaded it."""
        resident.leaving = True
        self._settle()
        try:
            yield
        finally:
            resident.leaving = resident.unloading is not None

    async def _vacate(self, resident: Resident) -> None:
        """Lets its running generations end, and moves its paused ones to disk."""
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
        if not resident.unloading:
            resident.leaving = True
            resident.unloading = asyncio.create_task(self._close(resident))
        return resident.unloading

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
            self._settle()


def _eviction_order(resident: Resident) -> tuple[object, ...]:
    return not resident.unloading, resident.running, len(resident.leases), resident.idle_since


def _log_notice(event: Progress | Notice) -> None:
    if isinstance(event, Notice):
        log.warning("%s", event.text)
