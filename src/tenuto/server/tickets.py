"""All the generations that a server knows by id: at work, paused on disk, and lately ended."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from weakref import WeakValueDictionary

from tenuto.core.errors import EngineError, LimitError, TenutoError
from tenuto.engine.saving.paused_store import KEEP_DAYS
from tenuto.server import stubs
from tenuto.server.config import Config
from tenuto.server.errors import HttpError, log
from tenuto.server.launch import Begin, Launcher
from tenuto.server.redaction import reason_of
from tenuto.server.terms import Terms
from tenuto.server.ticket import Ticket
from tenuto.server.waiting import in_daemon

_READABLE_SECONDS = 300
_READABLE_ENTRIES = 50_000  # in all ended tickets, each of which counts as at least _LEAST_ENTRIES
_LEAST_ENTRIES = 50
_UNKNOWN = (
    f"There is no such generation. One that has ended is kept for {_READABLE_SECONDS // 60} "
    f"minutes at most, and one that is paused for {KEEP_DAYS} days."
)
_STOPPING = "The server is shutting down."


class Tickets:
    def __init__(self, config: Config, launcher: Launcher, ended: Callable[[Ticket], None]) -> None:
        self.working: set[Ticket] = set()
        self.stopping = False
        self._config, self._launcher, self._report_end = config, launcher, ended
        self._by_id = WeakValueDictionary[str, Ticket]()  # one on disk stays while it has readers
        self._ended = OrderedDict[Ticket, tuple[int, asyncio.TimerHandle]]()
        self._ended_entries = 0
        self._watchdog: asyncio.Task[None] | None = None

    async def start(
        self, terms: Terms, begin: Begin, keep_alive: float | None, *, named: bool
    ) -> Ticket:
        """`named`: the caller chose its id, which may therefore be in use."""
        if named:
            stored = await asyncio.to_thread(stubs.read, terms.id)
            if stored or ((known := self._by_id.get(terms.id)) and known in self.working):
                raise HttpError(
                    409, "This generation_id is in use. Choose another, or cancel that."
                )
        self.check_open()
        limits = self._config.limits
        busy = sum(ticket.terms.choices for ticket in self.working if ticket.state != "paused")
        if busy + terms.choices > limits.parallel + limits.max_queue:
            raise LimitError(
                f"The server is busy: {busy} generations are running or waiting. "
                "Try again later, or raise --max-queue."
            )
        if len(self.working) >= limits.parallel + limits.max_queue + limits.max_paused:
            raise LimitError("Too many generations are paused. Resume or cancel some.")
        ticket = self._by_id[terms.id] = self._new(stubs.Stub(terms, [], {}))
        ticket.start(begin, keep_alive)
        return ticket

    async def find(self, generation_id: str) -> Ticket:
        ticket = self._by_id.get(generation_id)
        if ticket is None or ticket.on_disk:
            stub = await asyncio.to_thread(stubs.read, generation_id)
            ticket = self._by_id.get(generation_id)
            if stub and ticket is None:
                ticket = self._by_id[generation_id] = self._new(stub)
            elif not stub and ticket and ticket.on_disk:
                ticket = None
        if ticket is None:
            raise HttpError(404, _UNKNOWN)
        return ticket

    def without_record(self, generation_id: str) -> Ticket:
        """For cancelling one whose stub is damaged. A reader may have kept what that held."""
        blank = stubs.Stub(Terms(generation_id, "", "tenuto"), [], {})
        return self._by_id.setdefault(generation_id, self._new(blank))

    async def unfinished(self) -> list[Ticket]:
        found = {}
        for stub in await in_daemon(stubs.read_all):
            found[stub.terms.id] = self._new(stub)
            await asyncio.sleep(0)  # there may be a thousand, each with thousands of chunks
        found |= {ticket.terms.id: ticket for ticket in self.working}
        return sorted(found.values(), key=lambda ticket: ticket.terms.created)

    def check_open(self) -> None:
        if self.stopping:
            raise LimitError(f"{_STOPPING} Try again later.")

    async def drain(self, hurry: Callable[[], bool]) -> None:
        """Gives answers a while to end, and pauses the rest on disk."""
        self.stopping, deadline = True, monotonic() + self._config.grace_seconds
        for ticket in self.working:
            ticket.prepare_to_save()
        while any(ticket.state != "paused" for ticket in self.working):
            if hurry() or monotonic() > deadline:
                break
            await asyncio.sleep(0.05)
        await asyncio.gather(*map(self._put_away, list(self._by_id.values())))

    async def _put_away(self, ticket: Ticket) -> None:
        if ticket.launch and not self._hangs(ticket):
            try:
                await ticket.release(last_chance=True)
            except TenutoError as error:
                log.error("%s is lost: %s", ticket.request_id, reason_of(error))
        if not ticket.transcript.ended:
            resume = f"It is paused on disk: POST /api/generations/{ticket.terms.id}/resume."
            ticket.fail(LimitError(f"{_STOPPING} {resume if ticket.files else 'Ask again later.'}"))

    def _new(self, stub: stubs.Stub) -> Ticket:
        return Ticket(stub, self._launcher, self._config.limits.pause_memory_seconds, self._moved)

    def _moved(self, ticket: Ticket, working: bool) -> None:
        (self.working.add if working else self.working.discard)(ticket)
        if working and not self._watchdog:
            self._watchdog = asyncio.create_task(self._watch())
        if ticket.transcript.ended and ticket not in self._ended:
            self._report_end(ticket)
            self._keep_readable(ticket)

    def _keep_readable(self, ticket: Ticket) -> None:
        weight = max(_LEAST_ENTRIES, ticket.weight)
        timer = asyncio.get_running_loop().call_later(_READABLE_SECONDS, self._forget, ticket)
        self._ended[ticket] = weight, timer
        self._ended_entries += weight
        while self._ended_entries > _READABLE_ENTRIES and len(self._ended) > 1:
            self._forget(next(iter(self._ended)))

    def _forget(self, ticket: Ticket) -> None:
        weight, timer = self._ended.pop(ticket)
        self._ended_entries -= weight
        timer.cancel()
        if self._by_id.get(ticket.terms.id) is ticket:
            del self._by_id[ticket.terms.id]

    async def _watch(self) -> None:
        """Nobody waits for ever on a step that hangs."""
        while self.working:
            await asyncio.sleep(self._config.stall_seconds / 8)
            for ticket in [ticket for ticket in self.working if self._hangs(ticket)]:
                ticket.fail(EngineError("The model has stopped answering. Restart the server."))
        self._watchdog = None

    def _hangs(self, ticket: Ticket) -> bool:
        launch = ticket.launch
        return launch is not None and launch.lease.resident.hangs(self._config.stall_seconds)
